"""What passes between the notebook and its ranks."""
