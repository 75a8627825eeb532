"""The APIs that agents speak. Each turns its requests into the neutral form, and a Response into its own."""
