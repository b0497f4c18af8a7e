"""One module for each ecosystem. Importing this package loads none of them."""
