"""New labelled rows: which to draw, which to keep, and where they go."""
