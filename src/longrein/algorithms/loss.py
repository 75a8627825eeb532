"""The policy loss."""

from typing import NamedTuple

import torch
from torch import Tensor

from longrein.algorithms.config import AlgorithmConfig

_MAX_LOG_RATIO = 20


class LossInputs(NamedTuple):
    """Flat tensors, with one entry for each sampled token."""

    logprobs: Tensor
    """Under the current weights, with a gradient."""
    old_logprobs: Tensor
    """Under the weights that the step began with. NaN while those are the current ones."""
    rollout_logprobs: Tensor
    """As the engine reported them. NaN in an SFT batch."""
    ref_logprobs: Tensor
    """NaN without a KL term."""
    advantages: Tensor
    weights: Tensor


def policy_loss(inputs: LossInputs, config: AlgorithmConfig) -> Tensor:
    """Decoupled PPO: the clipped objective against the old policy, with truncated importance sampling (TIS) for the
    difference between that and the rollout policy. It is a sum, so a batch can be taken in chunks.
    """
    logprobs, old, rollout, ref, advantages, weights = inputs
    old = torch.where(old.isnan(), logprobs.detach(), old)
    importance = torch.exp(old - rollout).clamp(max=config.behaviour_cap).nan_to_num(1.0)
    ratio = torch.exp((logprobs - old).clamp(max=_MAX_LOG_RATIO))
    clipped = ratio.clamp(1 - config.clip, 1 + (config.clip_high or config.clip))
    loss = -torch.minimum(ratio * advantages, clipped * advantages)
    if config.kl:
        loss = loss + config.kl * kl_divergence(logprobs, torch.where(ref.isnan(), logprobs.detach(), ref))
    return torch.sum(weights * importance * loss)


def kl_divergence(logprobs: Tensor, ref_logprobs: Tensor) -> Tensor:
    """For each token, the k3 estimate of the KL divergence from the reference model."""
    log_ratio = (ref_logprobs - logprobs).clamp(max=_MAX_LOG_RATIO)
    return log_ratio.exp() - log_ratio - 1
