"""A job's tasks: loading and checking them, and the order in which steps take them."""
