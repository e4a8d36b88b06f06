"""Writing on a CPU in 8 bits, with LiteRT's products."""
