"""Lazy expressions of per-pixel layers, which a CPU evaluates in one pass over memory."""
