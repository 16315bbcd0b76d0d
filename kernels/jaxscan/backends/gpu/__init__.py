"""A SIMT programming model, which Mosaic compiles for a GPU and an interpreter runs on a CPU."""
