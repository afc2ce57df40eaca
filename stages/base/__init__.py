"""What stages are made of: their base classes, and what the engine hands them."""
