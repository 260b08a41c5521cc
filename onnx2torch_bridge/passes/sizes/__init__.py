"""Frees sizes that an exporter baked in. `freeing.py` says how."""
