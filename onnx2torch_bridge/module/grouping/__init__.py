"""Turns a flat graph, whose nodes know their scopes, into nested modules. See `group`."""
