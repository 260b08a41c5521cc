"""fx to fx, for optimize() only."""
