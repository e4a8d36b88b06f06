"""Export a model. Each format has a module with `write(model, path, precision)`, and the others are their parts."""
