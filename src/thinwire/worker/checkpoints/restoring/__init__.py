"""Choose a checkpoint, bring its files to each machine, and read them."""
