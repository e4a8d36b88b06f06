"""Sampling, decoding and scoring."""
