"""GRACE's PyTorch interfaces, `.dist` and `.torch`, over thinwire's methods."""
