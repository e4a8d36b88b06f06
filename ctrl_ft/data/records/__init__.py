"""Passages as tokens on disk: building a folder of records, and reading one."""
