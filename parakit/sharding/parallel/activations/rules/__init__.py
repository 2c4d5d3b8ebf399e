"""How operations work on shares. A rule that declines, or a missing one, costs a gather."""
