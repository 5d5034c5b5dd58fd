"""Worker processes that are replaced when they die."""
