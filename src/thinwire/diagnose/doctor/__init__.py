"""Check a machine, an environment and a script. Facts are gathered apart from judging them."""
