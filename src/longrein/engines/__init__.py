"""Engines: tokens in; tokens, logprobs and weight versions out."""
