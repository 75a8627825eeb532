"""Playing one episode, and scheduling many."""
