"""What the notebook's user sees and types."""
