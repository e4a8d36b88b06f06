"""Rows from each format of table, streamed. `opening` tells which format a source has."""
