"""What runs in the process of a dry run: one rank's step, on tensors without memory."""
