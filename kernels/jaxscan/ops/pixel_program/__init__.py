"""Graphs of per-pixel layers as data, and their CPU kernel. `PerPixel` and `conv3x3` use these."""
