"""What convert returns: the module's classes, its calls and its stored form."""
