"""The kinds of entry, and what a value becomes."""
