"""What each local rank is doing, where it is stuck, or why it died."""
