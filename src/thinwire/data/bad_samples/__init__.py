"""Describe samples that cannot be loaded, count them, and scan a dataset for them."""
