"""Safetensors files and Hugging Face folders."""
