"""What the user is told: progress, warnings and errors."""
