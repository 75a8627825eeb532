"""One module for each command. It checks the input and sets up the parts."""
