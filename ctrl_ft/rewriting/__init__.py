"""Rewriting a text under another code: its training phases, its inference and its table command."""
