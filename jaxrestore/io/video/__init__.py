"""Decodes, transforms and re-encodes videos with PyAV. `rewriting` is the entry point."""
