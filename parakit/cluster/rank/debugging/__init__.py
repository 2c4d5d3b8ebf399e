"""A rank's part in being looked into: its debugger, keyboard, probes, log and pauses."""
