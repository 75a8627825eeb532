"""A gym environment as its own interpreter sees it. This file imports nothing of longrein, and must run on 3.10."""

import base64
import importlib
import importlib.util
import io
import math
import random
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

_SUCCESS_KEYS = ("success", "is_success", "won")


def load(name: str, args: Mapping[str, Any]) -> "Game":
    """A first game shows mistakes before the job starts, and does the imports that every fork would repeat."""
    make = partial(_find(name), **args)
    first = Game(make)
    first.reset(0)
    first.close()
    return Game(make)


class Game:
    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make
        self._env: Any = None

    def reset(self, seed: int) -> list[Any]:
        random.seed(seed)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(seed)
        self._env = self._make()
        observation, info = _unpacked(self._env.reset(seed=seed), "reset", "observation", "info")
        return _parts(observation, info)

    def step(self, action: str) -> dict[str, Any]:
        names = ("observation", "reward", "terminated", "truncated", "info")
        observation, reward, terminated, truncated, info = _unpacked(self._env.step(action), "step", *names)
        if not math.isfinite(reward := float(reward)):
            sys.exit(f"step gave the reward {reward}, which is no finite number")
        return {
            "observation": None if terminated or truncated else _parts(observation, info),
            "last_words": observation if isinstance(observation, str) else "",
            "reward": reward,
            "truncated": bool(truncated),
            "success": next((bool(info[key]) for key in _SUCCESS_KEYS if key in info), None),
        }

    def reference(self) -> list[str] | None:
        replies = self._env.reference() if hasattr(self._env, "reference") else None
        return None if replies is None else list(map(str, replies))

    def close(self) -> None:
        if hasattr(self._env, "close"):
            self._env.close()


def _unpacked(result: Any, method: str, *names: str) -> list[Any]:
    if not (isinstance(result, tuple) and len(result) == len(names) and isinstance(result[-1], Mapping | None)):
        sys.exit(f"{method} gave {result!r:.80}, and must give ({', '.join(names)})")
    return [*result[:-1], result[-1] or {}]


def _parts(observation: Any, info: Mapping[str, Any]) -> list[Any]:
    if isinstance(observation, str):
        return [_text(observation, info)]
    items = list(observation.values()) if isinstance(observation, Mapping) else observation
    items = items if isinstance(items, list | tuple) else [items]
    if not any(map(_is_image, items)) or not all(isinstance(item, str) or _is_image(item) for item in items):
        sys.exit(f"the observation {observation!r:.80} is no text or image; write a wrapper that describes it")
    return [item if isinstance(item, str) else {"png": _png(item)} for item in items]


def _is_image(value: Any) -> bool:
    """It may be one of Pillow's, or an array of bytes [height, width, 3], as Gymnasium renders it."""
    pillow = sys.modules.get("PIL.Image")
    is_array = getattr(value, "shape", ())[2:] == (3,) and str(value.dtype) == "uint8"
    return is_array or bool(pillow and isinstance(value, pillow.Image))


def _png(value: Any) -> str:
    from PIL import Image

    pixels = value if isinstance(value, Image.Image) else Image.fromarray(value)
    pixels.convert("RGBA").save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def _text(observation: str, info: Mapping[str, Any]) -> str:
    """gem gives the board and the call to move as a `suffix`, without which its games cannot be played."""
    parts = [part for part in (info.get("prefix"), observation, info.get("suffix")) if part and isinstance(part, str)]
    return "".join([*(part if part.endswith("\n") else f"{part}\n" for part in parts[:-1]), *parts[-1:]])


def _find(name: str) -> Any:
    source, _, attribute = name.rpartition(":")
    if not source.endswith(".py"):
        module = importlib.import_module(source)
    elif not (path := Path(source)).is_file():
        sys.exit("there is no such file")
    else:
        sys.path.insert(0, str(path.parent))
        spec = importlib.util.spec_from_file_location(f"{path.stem}_", path)
        assert spec and spec.loader
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    if not callable(found := getattr(module, attribute, None)):
        sys.exit(f"it has no function or class {attribute}")
    return found
