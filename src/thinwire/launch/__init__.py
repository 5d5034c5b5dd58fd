"""The agent that starts ranks, and what it sets up inside them."""
