"""A small byte-level transformer, trained on any text."""
