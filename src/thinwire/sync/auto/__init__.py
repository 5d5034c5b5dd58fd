"""`auto`: measure the job and its link, and use the gentlest method that hides the link."""
