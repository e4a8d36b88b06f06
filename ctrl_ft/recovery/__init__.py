"""Keeping a run alive: its folder, whether a command resumes it, signals, restarts, and the runs before it."""
