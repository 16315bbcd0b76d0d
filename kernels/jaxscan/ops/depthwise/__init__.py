"""Depthwise 3x3 convolution, with an optional SiLU."""
