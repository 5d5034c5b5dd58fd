"""Where each loop over a loader begins, and how far it has come."""
