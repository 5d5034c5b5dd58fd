"""What a wire saves, and how that carries over to other ranks."""
