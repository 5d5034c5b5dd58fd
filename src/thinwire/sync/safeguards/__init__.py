"""Keep a method's state right when a script discards, repeats or edits what it is given."""
