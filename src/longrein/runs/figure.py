"""A run's reward curve, as an image."""

import io
from collections.abc import Mapping


def reward_figure(training: Mapping[int, float], held_out: Mapping[int, float]) -> bytes:
    """Draw the mean rewards by step as a PNG."""
    from matplotlib.figure import Figure  # slow to import
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(6.4, 3.4), dpi=130)
    axes = figure.add_axes((0.09, 0.14, 0.89, 0.83), xlabel="Step", ylabel="Mean reward")
    for label, colour, marker, rewards in (
        ("training", "#2563eb", "", training),
        ("held-out", "#ea580c", "o", held_out),
    ):
        if rewards:
            axes.plot(list(rewards), list(rewards.values()), label=label, color=colour, marker=marker)
            axes.legend(frameon=False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    figure.savefig(image := io.BytesIO(), format="png")
    return image.getvalue()
