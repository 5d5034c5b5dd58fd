"""Where a trainer and its samplers meet: a bounded queue of episodes, and a few notes."""
