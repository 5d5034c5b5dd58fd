"""Saving has two parts: a `Snapshot` of each rank's state, and a writer that stores it."""
