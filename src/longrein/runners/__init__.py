"""Runners play episodes: on this machine, on a Ray cluster, or on AgentCore."""
