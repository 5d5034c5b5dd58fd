"""Moves bytes between ranks, and knows who those are. It knows nothing of gradients."""
