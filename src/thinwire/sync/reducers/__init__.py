"""Reducers, which turn each rank's tensors into their agreed mean."""
