"""Read any job's log: bytes to lines, lines to events, events to a diagnosis."""
