"""The report: whether a model is good, whether it is safe to share, and what to do next."""
