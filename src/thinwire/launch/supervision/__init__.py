"""Watch a job's ranks, on every machine, and say why it failed."""
