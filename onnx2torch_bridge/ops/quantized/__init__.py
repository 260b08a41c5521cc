"""Quantisation, and operators on quantised values."""
