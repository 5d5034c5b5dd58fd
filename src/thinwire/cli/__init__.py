"""Parse, call, print. Each command has a file, imported only when it runs."""
