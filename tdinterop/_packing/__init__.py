"""The packed form: a manifest, and one buffer that holds all the tensors."""
