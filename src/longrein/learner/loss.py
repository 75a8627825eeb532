"""The loss."""

import torch
from torch import Tensor

from longrein.learner.config import LearnerConfig
from longrein.learner.terms import Terms


def policy_loss(logprobs: Tensor, terms: Terms, config: LearnerConfig) -> Tensor:
    """Decoupled PPO, summed over some of a batch's terms. `logprobs` [terms] are the current weights'.

    A batch gets one update, so the proximal policy is the current one. The ratio is then 1 and no clip can bind, and
    what remains is the policy gradient, corrected for the sampler's difference from the learner. A teacher's
    tokens had no sampler, and get no correction.
    """
    sampled, advantage, weight = (
        torch.from_numpy(column).to(logprobs.device) for column in (terms.sampled, terms.advantage, terms.weight)
    )
    proximal = logprobs.detach()
    behaviour = torch.exp(proximal - sampled).clamp(max=config.behaviour_cap).nan_to_num(1.0)
    ratio = torch.exp(logprobs - proximal)
    return -(weight * behaviour * ratio * advantage).sum()
