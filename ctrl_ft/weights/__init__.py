"""Our model folder, and the layouts of other projects, in and out."""
