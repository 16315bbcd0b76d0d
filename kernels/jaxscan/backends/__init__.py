"""Kernel dispatch, self-checks and the CPU and GPU programming models, independent of any op."""
