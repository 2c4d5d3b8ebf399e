"""What the ranks print, as the notebook or the terminal shows it."""
