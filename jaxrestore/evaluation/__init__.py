"""Scores models and precomputed outputs under the protocols of published benchmarks."""
