"""Evidence that the codes of a model steer it, or that they do not."""
