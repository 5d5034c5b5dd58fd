"""What the launcher sets up inside a rank's process, around a script that it never edits."""
