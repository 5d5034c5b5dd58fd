"""How the ranks that use one loader find each other, and check that they agree."""
