"""Pure plans: a batch size and arguments give a new batch size and a function on one tensor."""
