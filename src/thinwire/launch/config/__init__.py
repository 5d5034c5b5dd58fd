"""How a job is described: flags, their defaults from the environment, and ranks' variables."""
