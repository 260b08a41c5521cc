"""The callables that rewrites put in place of modules. They hold their weights."""
