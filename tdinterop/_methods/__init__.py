"""The public methods, by topic.

A TensorClass field may have the name of a method, so no method here calls another through `self`.
"""
