"""How the agents of several machines find each other, and agree on who is in the job."""
