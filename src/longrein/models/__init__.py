"""Stock transformers models, as the embedded engine and the learner both run them."""
