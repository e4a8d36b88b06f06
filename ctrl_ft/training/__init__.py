"""The training step, the loop around it, and the phases that a run goes through."""
