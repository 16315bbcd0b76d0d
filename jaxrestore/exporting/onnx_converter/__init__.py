"""Translates a jaxpr, whose shapes can be symbolic, to standard ONNX operators."""
