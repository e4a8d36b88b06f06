"""A table in, and the same table out with more columns: labelled, filled or rewritten."""
