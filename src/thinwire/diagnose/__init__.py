"""From evidence to findings. It needs only the standard library, so it works where torch is broken."""
