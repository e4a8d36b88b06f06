"""Generate synthetic labelled rows, and keep only those that pass for real ones."""
