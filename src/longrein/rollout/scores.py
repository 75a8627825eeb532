"""What is measured of a round of episodes: mean reward, pass@k, pass^k, sampling metrics and shared prompts."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import comb
from statistics import fmean

from longrein.core.episode import Episode, Group
from longrein.core.timeline import ACTIVITIES
from longrein.core.tokens import RECENT, Tokens, common_prefix

_OUR_METRICS = {
    *("reward", "void", "entropy", "episode_calls", "episode_tokens", "cut_replies", "uniform_groups", "replaced"),
    *("tampered", "unparsed_tool_calls", "refused_requests", "tool_errors", "grader_errors", "success"),
    *("branched_reward", "branched_success", "branched_groups", "replayed_calls", "departures", "missed_forks"),
    *("gap", "stale_gap", "staleness", "grad_norm", "lr", "trained_tokens", "warm_start_loss"),
    *("seconds", "rollout_seconds", "tokens_per_second", *(f"{activity}_seconds" for activity in ACTIVITIES)),
}
"""A step may lack some of these, and their curves must then have a gap."""
_SHOWN_TOKENS = 16


@dataclass(frozen=True)
class Scores:
    """Void episodes count only where a name says so. A mean over nothing is None."""

    episodes: int
    void: int
    mean_reward: float | None
    mean_reward_voids_as_zero: float
    pass_at_k: float | None
    """pass@k: the share of tasks that at least one episode passed."""
    pass_all_k: float | None
    """The share of tasks that every episode passed."""
    pass_hat_k: dict[int, float]
    """pass^k: for each k, the chance that k episodes of a task all pass, over the tasks that have that many."""
    outcomes: dict[str, int]
    usage: dict[str, int]
    unparsed_tool_calls: int
    """How many replies looked like a tool call, and reached the agent as text."""
    refused_requests: int
    tampered: int
    tool_errors: int
    """How many tool calls raised."""
    grader_errors: int


def score(groups: Sequence[Group]) -> Scores:
    episodes = [episode for group in groups for episode in group]
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    passes = list(filter(None, ([e.passed for e in group if e.reward is not None] for group in groups)))
    return Scores(
        episodes=len(episodes),
        void=sum(episode.grade is None for episode in episodes),
        mean_reward=fmean(rewards) if rewards else None,
        mean_reward_voids_as_zero=sum(rewards) / len(episodes),
        pass_at_k=fmean(map(any, passes)) if passes else None,
        pass_all_k=fmean(map(all, passes)) if passes else None,
        pass_hat_k={
            k: fmean(comb(sum(task), k) / comb(len(task), k) for task in passes if len(task) >= k)
            for k in range(1, max(map(len, passes), default=0) + 1)
        },
        outcomes=dict(Counter(episode.outcome for episode in episodes)),
        usage=dict(sum((Counter(episode.usage) for episode in episodes), Counter[str]())),
        unparsed_tool_calls=sum(episode.unparsed_tool_calls for episode in episodes),
        refused_requests=sum(len(episode.refused) for episode in episodes),
        tampered=sum(episode.grade.verdict == "tampered" for episode in episodes if episode.grade),
        tool_errors=sum(len(episode.tool_errors) for episode in episodes),
        grader_errors=sum(episode.is_grader_error for episode in episodes),
    )


def named_apart(values: Mapping[str, float], source: str, taken: Container[str]) -> dict[str, float]:
    """Name metrics that come from a user's code. One whose name means something else gets `source` in front of it."""

    def is_ours(name: str) -> bool:
        whole = name.partition("/")[0]
        return whole in _OUR_METRICS or whole in taken or whole.startswith(("val_", "teacher_"))

    return {f"{source}_{name}" if is_ours(name) else name: value for name, value in values.items()}


def sampling_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """Measure the episodes that are not void. The mean negative logprob of their tokens estimates the entropy."""
    if not (episodes := [episode for group in groups for episode in group if episode.grade]):
        return {}
    calls = [call for episode in episodes for call in episode.own_calls]
    replies = [call.reply for call in calls]
    sizes = {"episode_calls": len(replies), "episode_tokens": sum(len(reply.ids) for reply in replies)}
    metrics = {name: size / len(episodes) for name, size in sizes.items()}
    if sampled := sum(len(reply.logprobs) for reply in replies):
        metrics["entropy"] = -sum(float(reply.logprobs.sum()) for reply in replies) / sampled
    if calls:
        metrics["cut_replies"] = fmean(call.cut for call in calls)
    metrics["tampered"] = fmean(episode.grade.verdict == "tampered" for episode in episodes if episode.grade)
    rewards = [[e.reward for e in group if e.reward is not None] for group in groups]
    if compared := [group for group in rewards if len(group) > 1]:
        metrics["uniform_groups"] = fmean(len(set(group)) == 1 for group in compared)
    if branched := [episode for episode in episodes if episode.parent]:
        metrics["branched_groups"] = fmean(group[0].parent is not None for group in groups)
        metrics["replayed_calls"] = sum(call.replayed for episode in branched for call in episode.calls)
        metrics["departures"] = sum(episode.departure is not None for episode in branched)
        metrics["missed_forks"] = sum(episode.missed_fork for episode in branched)
    return metrics


def reward_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """A branch has had a start that the policy did not earn, so its rewards have names of their own."""
    values = defaultdict[str, list[float]](list)
    for episode in (episode for group in groups for episode in group):
        prefix = "branched_" if episode.parent else ""
        if episode.reward is not None:
            values[f"{prefix}reward"].append(episode.reward)
            values[f"{prefix}success"].append(episode.passed)
        for name, part in episode.grade.parts.items() if episode.grade else ():
            values[f"{prefix}reward_{name}"].append(part)
    return {name: fmean(own) for name, own in values.items()}


@dataclass(frozen=True)
class Divergence:
    """A prompt that departs from its predecessor, which is the recent call of its episode that is most like it."""

    task: str
    sample: int
    call: int
    token: int
    """How many tokens the two have in common."""
    after: str
    """The end of their common text."""
    was: str
    now: str


@dataclass(frozen=True)
class Sharing:
    prompt_tokens: int
    shared: float
    """The share of those that continue a prefix of an earlier call, or of an earlier episode's first prompt."""
    diverging_calls: int
    first_divergence: Divergence | None


def prompt_sharing(episodes: Iterable[Episode], decode: Callable[[Tokens], str]) -> Sharing | None:
    total = shared = diverging = 0
    first, openings = None, deque[Tokens](maxlen=RECENT)
    for episode in episodes:
        recent = deque[Tokens](maxlen=RECENT)
        for number, call in enumerate(episode.calls):
            matches = ((common_prefix(earlier, call.prompt), earlier) for earlier in reversed(recent or openings))
            common, base = max(matches, key=lambda match: match[0], default=(0, call.prompt))
            total, shared = total + len(call.prompt), shared + common
            if recent and common < len(base):
                diverging += 1
                before, after = slice(max(0, common - _SHOWN_TOKENS), common), slice(common, common + _SHOWN_TOKENS)
                texts = map(decode, (base[before], base[after], call.prompt[after]))
                first = first or Divergence(episode.task, episode.sample, number, common, *texts)
            recent.append(call.tokens)
        openings.extend(call.prompt for call in episode.calls[:1])
    return Sharing(total, shared / total, diverging, first) if total else None
