"""Making, casting, reshaping and indexing tensors."""
