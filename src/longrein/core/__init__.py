"""The records, the protocols and the token tree. Imports nothing else of ours, and no torch."""
