"""Finds the layers behind the idioms that exporters write for them."""
