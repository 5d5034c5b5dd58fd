"""Complete trainers, built on the public API and one shared loop."""
