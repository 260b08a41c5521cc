"""Checks a converted model against known answers."""
