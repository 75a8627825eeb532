"""The loss."""

import numpy as np
import torch
from torch import Tensor

from longrein.learner.config import LearnerConfig
from longrein.learner.terms import Terms
from longrein.models.device import upload

_WIDEST_LOG_RATIO = 20


def policy_loss(logprobs: Tensor, terms: Terms, config: LearnerConfig) -> Tensor:
    """Decoupled PPO, summed over some of a batch's terms. `logprobs` [terms] are the current weights'.

    The proximal policy is the one that the step began with. A teacher's tokens had no sampler, and get no correction.
    """
    columns = (terms.sampled, terms.proximal, terms.initial, terms.advantage, terms.weight)
    sampled, proximal, initial, advantage, weight = upload(np.stack(columns), logprobs.device)
    proximal = torch.where(proximal.isnan(), logprobs.detach(), proximal)
    behaviour = torch.exp(proximal - sampled).clamp(max=config.behaviour_cap).nan_to_num(1.0)
    ratio = torch.exp((logprobs - proximal).clamp(max=_WIDEST_LOG_RATIO))
    clipped = ratio.clamp(1 - config.clip, 1 + (config.clip_high or config.clip))
    loss = -torch.minimum(ratio * advantage, clipped * advantage)
    if config.kl:
        loss = loss + config.kl * divergence(logprobs, torch.where(initial.isnan(), logprobs.detach(), initial))
    return torch.sum(weight * behaviour * loss)


def divergence(logprobs: Tensor, initial: Tensor) -> Tensor:
    """For each token, an estimate of the KL divergence from the initial model that is never negative (k3)."""
    log_ratio = (initial - logprobs).clamp(max=_WIDEST_LOG_RATIO)
    return log_ratio.exp() - log_ratio - 1
