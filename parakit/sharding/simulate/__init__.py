"""What a plan costs, worked out without ranks."""
