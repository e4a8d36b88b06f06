"""Rows from each format of table, streamed. `opening.read_rows` is the one way in."""
