"""Disposable roots in which model-written commands run."""
