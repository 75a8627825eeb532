"""Checks what an Environment and its Worlds return, which may be a user's own code, and converts it to plain values.

numpy's and torch's scalars count as the numbers that they hold. What cannot be converted is a Fault
before the policy has acted, and a grader error after that.
"""

import json
import logging
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from longrein.core.errors import Fault, InputError
from longrein.core.images import as_content
from longrein.core.masking import mask, masked
from longrein.core.world import Action, Broken, Grade, Task, World, as_text

log = logging.getLogger(__name__)

_MAX_REWARD = 3.4e38
"""The largest fp32 number, in which the learner computes."""


def checked_tasks(loaded: Any, source: str) -> list[Task | Broken]:
    """An id becomes a text. An integer stays one, since the environment may index by it. Raises InputError."""
    tasks = list(loaded) if isinstance(loaded, Iterable) else [loaded]
    for task in tasks:
        if not isinstance(task, Task | Broken):
            raise InputError(f"{source} gave {task!r:.80}, and must give a list of Tasks")
        name = _scalar(task.id)
        object.__setattr__(task, "id", name if isinstance(name, int) else as_text(name))
    return tasks


def check_prompts(world: World) -> None:
    if (opening := as_content(given := getattr(world, "opening", None))) is not given:
        world.opening = opening
    for name, text in (("opening", opening), ("instructions", world.instructions or "")):
        if not isinstance(text, str):
            raise Fault(f"the environment's {name} gave {text!r:.80}, which is not text")


def checked_grade(grade: Any) -> Grade:
    try:
        return _plain_grade(grade)
    except TypeError as error:
        return Grade(0.0, False, "grader_error", log=mask(f"The environment's grade() gave {error}."))


def _plain_grade(grade: Any) -> Grade:
    if not isinstance(grade, Grade):
        raise TypeError(f"{grade!r:.80}, and must give a Grade")
    reward, passed, tests = _number(grade.reward), _scalar(grade.passed), grade.tests or {}
    if reward is None or abs(reward) > _MAX_REWARD:
        raise TypeError(f"the reward {grade.reward!r:.80}, which is no finite number in fp32")
    if hasattr(passed, "shape") or (isinstance(passed, str) and passed):  # "false" would count as true
        raise TypeError(f"passed={passed!r:.80}, which must be True or False")
    if not (isinstance(grade.verdict, str) and grade.verdict):
        raise TypeError(f"the verdict {grade.verdict!r:.80}, which must be a name such as 'graded'")
    if not isinstance(tests, Mapping):
        raise TypeError(f"tests={tests!r:.80}, which must map each test's name to its status")
    statuses = {as_text(name): _status(_scalar(status)) for name, status in tests.items()}
    patch = None if grade.patch is None else as_text(grade.patch)
    given = grade.parts or {}
    numbers = {as_text(name): _number(part) for name, part in given.items()} if isinstance(given, Mapping) else None
    if numbers is None or None in numbers.values():
        raise TypeError(f"parts={given!r:.80}, which must map each name to a finite number")
    parts = {name: float(number or 0) for name, number in numbers.items()}
    output, turns = mask(as_text(grade.log)), _turn_rewards(grade.turn_rewards)
    return Grade(
        float(reward), bool(passed), grade.verdict, masked(statuses), output, masked(patch), parts, turns, grade.work
    )


def _turn_rewards(given: Any) -> tuple[float, ...]:
    numbers = list(map(_number, given)) if isinstance(given, Iterable) else [None]
    if None in numbers:
        raise TypeError(f"turn_rewards={given!r:.80}, which must be a list of finite numbers")
    return tuple(float(number or 0) for number in numbers)


def checked_response(response: Any) -> str | None:
    if not isinstance(response := as_content(response), str | None):
        raise TypeError(f"the environment's respond() gave {response!r:.80}, which is neither text nor None")
    return response


def checked_reference(actions: Iterable[Any] | None) -> list[Action] | None:
    """Its arguments become what an agent would send."""
    if actions is None:
        return None
    try:
        return [Action(a.tool, json.loads(json.dumps(dict(a.arguments), default=_as_json))) for a in actions]
    except (AttributeError, TypeError, ValueError) as error:
        raise Fault(f"the environment's reference() must give Actions whose arguments are JSON: {error}") from None


def checked_usage(usage: Mapping[Any, Any] | None) -> dict[str, Any]:
    """Usage is no part of the score, so a bad entry is only left out."""
    counts = {str(name): _number(count) for name, count in (usage or {}).items()}
    for name in (name for name, count in counts.items() if count is None):
        log.warning("The environment's usage of %s is no finite number, and is left out.", name)
    return {name: count for name, count in counts.items() if count is not None}


def _scalar(value: Any) -> Any:
    with suppress(AttributeError, ValueError, RuntimeError):  # it is no array, or holds several values
        return value.item()
    return value


def _number(value: Any) -> float | None:
    """None if it is not finite, or no number."""
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if math.isfinite(value := _scalar(value)):
            return int(value) if isinstance(value, int) else float(value)
    return None


def _status(status: Any) -> str:
    return ("passed" if status else "failed") if isinstance(status, bool) else as_text(status)


def _as_json(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"found {value!r:.80}")
    return value.tolist()
