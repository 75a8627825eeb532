"""Plumbing that knows nothing of training: threads, clocks, files, AWS and Ray."""
