"""Brings nodes of old opsets to their operator's newest meaning; a file of adapters per family."""
