"""Arithmetic, reductions, matrix products, signals and random numbers."""
