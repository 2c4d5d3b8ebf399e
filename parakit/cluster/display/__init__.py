"""What the user sees of a cell: its output, in a notebook or on a terminal."""
