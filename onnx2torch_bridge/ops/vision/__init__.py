"""Decoding, resizing and sampling images, and detectors' operators."""
