"""Advantages and losses, as functions of rewards and of flat tensors."""
