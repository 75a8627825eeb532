"""Train the model behind any agent with reinforcement learning, and leave the agent as it is."""
