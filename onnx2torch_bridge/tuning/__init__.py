"""Where release 0.1.0 kept `optimize`. Its pickles look here first."""
