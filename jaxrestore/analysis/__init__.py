"""Measures the FLOPs, time, memory and receptive field of a network."""
