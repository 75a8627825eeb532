"""A few lines of YAML can nest past the stack, or expand to billions of values through aliases."""

import yaml

FAST_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

_MAX_DEPTH, _MAX_VALUES = 40, 100_000


def refuse_bombs(text: str) -> None:
    """Raises a YAMLError. It reads events, which needs no recursion and expands nothing."""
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
