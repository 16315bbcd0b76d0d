"""The jobs of `python -m experiments.gpu_check`, their scheduler and their report."""
