"""The Python half of the explorer. Its front end is in widgets/."""
