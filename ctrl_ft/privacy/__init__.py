"""What in a text may identify a person. This package takes plain text, and has no TensorFlow."""
