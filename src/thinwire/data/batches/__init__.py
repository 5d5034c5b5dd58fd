"""From a rank's share to its batches: `indexed` and `iterable` ask, and workers run the rest."""
