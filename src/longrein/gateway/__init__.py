"""The HTTP server that answers an agent's model calls and records their tokens."""
