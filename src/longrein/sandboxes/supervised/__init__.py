"""The trainer's side of sandboxes that a supervisor holds (see `supervisor`): those of bubblewrap and of Apptainer."""
