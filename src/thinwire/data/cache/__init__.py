"""The cached parallel map."""
