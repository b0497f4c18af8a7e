"""Containers as safetensors files. docs/files.md describes the format."""
