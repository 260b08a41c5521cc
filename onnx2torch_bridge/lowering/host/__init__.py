"""Keeps shape computations on the host, as Python numbers.

A small value that stems from Shape or Size is followed element by element. Operators that only
move elements about leave no trace in the module, and arithmetic becomes Python's own, so that
Shape, Gather, Unsqueeze, Concat and Reshape read `reshape(y, (x.shape[0], 12, 32))`.
"""
