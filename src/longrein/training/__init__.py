"""The training loop, its batches, its learner and its records."""
