"""Open a model in any layout as a lazy `Pretrained`, and write our own model folders and checkpoints."""
