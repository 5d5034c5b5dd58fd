"""How a job is described: its flags, and their defaults from the environment."""
