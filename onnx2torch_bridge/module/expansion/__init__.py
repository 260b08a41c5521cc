"""The way from a layer back to the operators that compute it, for export and for optimize."""
