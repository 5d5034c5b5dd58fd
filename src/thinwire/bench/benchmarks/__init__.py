"""A module for each action of `thinwire bench`."""
