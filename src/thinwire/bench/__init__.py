"""Emulated links, benchmarks and the demo."""
