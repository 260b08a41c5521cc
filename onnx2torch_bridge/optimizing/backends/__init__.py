"""oneDNN, Inductor and CUDA graphs, each behind one module."""
