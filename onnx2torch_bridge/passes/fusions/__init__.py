"""Recognises operators that an exporter spelled out, and puts the standard operator back."""
