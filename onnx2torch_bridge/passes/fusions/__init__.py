"""Finds operators that an exporter decomposed, and puts them back; export decomposes them again."""
