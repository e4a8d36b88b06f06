"""Files: safe writes, versions of the stored formats, and reading text."""
