"""The arithmetic of orders, and of who gets what. Stored states rest on it."""
