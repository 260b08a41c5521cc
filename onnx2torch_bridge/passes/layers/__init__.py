"""Recognises nodes with constant weights that a stock torch.nn layer computes exactly."""
