"""The trainer's side of sandboxes that a keeper holds (see `keeper`): those of bubblewrap and of Apptainer."""
