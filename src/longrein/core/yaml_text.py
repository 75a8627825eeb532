"""What is wrong with a YAML file that someone wrote."""

from pathlib import Path

import yaml

from longrein.core.errors import InputError

FAST_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

_MAX_DEPTH, _MAX_VALUES = 40, 100_000
_UNSEEN = {"\t": "a tab", "\xa0": "a no-break space"}


def refuse_bombs(text: str) -> None:
    """A few lines can nest past the stack, or expand to billions of values through aliases. Raises a YAMLError."""
    sizes: dict[str | None, float] = {}
    opened: list[tuple[str | None, float]] = []
    values = 0.0
    for event in yaml.parse(text, FAST_LOADER):
        values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            sizes[event.anchor] = float("inf")  # an alias from within would never end
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = values - before
        if len(opened) > _MAX_DEPTH or values > _MAX_VALUES:
            problem = f"it has more than {_MAX_VALUES} values, or is nested more than {_MAX_DEPTH} deep"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]


def invalid(path: Path, text: str, error: Exception) -> InputError:
    """It names a character that looks like a space, if the line or one shortly before it has one."""
    if not (isinstance(error, yaml.MarkedYAMLError) and error.problem_mark):
        return InputError(f"{path}: not valid YAML: {str(error).splitlines()[0]}")
    line = error.problem_mark.line + 1
    near = list(enumerate(text.splitlines(), 1))[max(0, line - 3) : line]
    hints = (f"; line {n} has {name} in place of a space" for n, s in near for c, name in _UNSEEN.items() if c in s)
    return InputError(f"{path}, line {line}: not valid YAML: {error.problem}{next(hints, '')}")
