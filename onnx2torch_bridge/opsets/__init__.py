"""Takes nodes up to their operator's newest meaning, and back down; a file per family."""
