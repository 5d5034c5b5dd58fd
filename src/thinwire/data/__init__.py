"""Loading that survives bad samples and dead workers."""
