"""Parts that loading, checkpoints and the launcher share."""
