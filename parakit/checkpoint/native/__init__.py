"""parakit's own format on disk. docs/format.md describes it."""
