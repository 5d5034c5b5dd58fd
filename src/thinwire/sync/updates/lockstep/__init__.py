"""`lockstep`: Adam's steps at a fraction of a bit an entry, with the same weights on all ranks."""
