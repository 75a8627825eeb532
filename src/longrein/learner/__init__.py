"""From graded episodes to new weights."""
