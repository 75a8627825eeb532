"""How a pass spends its memory."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Plan:
    """No field changes the gradient."""

    budget: int
    """Tokens in one forward and backward pass."""
    logit_rows: int
    """Tokens whose logits exist at once."""
    checkpointing: bool = False
    """Each layer keeps only its input and its attention's output for the backward pass."""
    offload: bool = False
    """The context's keys and values, and their gradient, wait in host memory."""

    def __str__(self) -> str:
        means = {"gradient checkpointing": self.checkpointing, "the context's keys in host memory": self.offload}
        used = " and ".join(name for name, is_used in means.items() if is_used)
        return f"a token budget of {self.budget:,}" + (f", with {used}" if used else "")
