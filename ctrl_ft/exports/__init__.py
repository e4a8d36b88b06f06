"""Models in the layouts of other tools, and adapters."""
