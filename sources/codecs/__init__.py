"""Turn the bytes of a field into a value, and back."""
