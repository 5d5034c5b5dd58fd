"""The ranks' processes: the links to them, their output, and how all of them are ended."""
