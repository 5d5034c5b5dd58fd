"""From evidence to findings. It uses only the standard library, so it works without torch."""
