"""Front ends for scripts that were written for other libraries."""
