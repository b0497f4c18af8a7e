"""The node and its walks: the only code that inserts entries and validates them."""
