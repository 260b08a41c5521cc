"""Writes a converted module as a Python package that needs only torch, numpy and safetensors."""
