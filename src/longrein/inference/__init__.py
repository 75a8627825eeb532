"""From the config's `model` and `engine` to a model that answers requests."""
