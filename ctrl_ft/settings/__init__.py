"""What a user can ask for, declared once and checked."""
