"""What runs under the agent's interpreter. It imports nothing of longrein, and must run on Python 3.10."""
