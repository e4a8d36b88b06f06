"""What a sample must be and must hold: enforced as it is generated, and checked again once it is finished."""
