"""Pipelines: each stage runs the model's own forward, and replays what the stages before it have done."""
