"""What each run read, so that it is reused only while all that is unchanged."""
