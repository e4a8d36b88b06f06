"""Control codes, and how they steer."""
