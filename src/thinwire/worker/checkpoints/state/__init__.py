"""Take state from a script's objects, and give it back to them."""
