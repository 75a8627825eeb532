"""The run folder: config, episodes, metrics, log and checkpoints."""
