"""From the files that people have to passages of text with their codes."""
