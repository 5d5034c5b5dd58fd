"""The environment variables through which the launcher tells a rank what to set up."""

ATTEMPT_VARIABLE = "THINWIRE_ATTEMPT"
"""0 at first. Unlike torch's restart count, it also rises when another machine restarts."""
