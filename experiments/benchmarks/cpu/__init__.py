"""The parts of `python -m experiments.benchmark`, whose workloads are sized for a CPU."""
