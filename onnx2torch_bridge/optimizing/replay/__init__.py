"""Runs a rewritten graph, and replays its torch calls for shapes that recur."""
