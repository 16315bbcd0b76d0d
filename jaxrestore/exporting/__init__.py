"""Exports a trained model to ONNX or with `jax.export`."""
