"""Where checkpoints are kept: a local folder or an object store."""
