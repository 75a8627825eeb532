"""The config: its schema, its YAML file and overrides, and the class of each `kind`."""
