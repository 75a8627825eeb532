"""The trainer's side of sandboxes that a supervisor runs (see `supervisor`): those of bubblewrap and Apptainer."""
