"""What a text holds, in any script."""
