"""How a run fits in memory: what each way to run the step needs, and the fastest that fits."""
