"""The order of an epoch's samples, and each rank's share of it."""
