"""Connecting to a Ray cluster, and unwrapping its errors."""

import asyncio
import logging
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, redirect_stdout
from typing import TypeVar, cast

import ray
from ray.exceptions import RayError, RayTaskError

from longrein.core.errors import InputError

T = TypeVar("T")


@asynccontextmanager
async def connected() -> AsyncIterator[None]:
    """Connect to RAY_ADDRESS, or else to this machine's cluster. A program's own connection is kept."""
    if ray.is_initialized():
        yield
        return
    with redirect_stdout(sys.stderr):  # Ray prints there that a node has died
        await asyncio.to_thread(_connect)  # on the main thread, Ray would take SIGTERM for itself
        try:
            yield
        finally:
            await asyncio.to_thread(ray.shutdown)


def _connect() -> None:
    address = os.environ.get("RAY_ADDRESS") or "auto"
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except RayError as error:
        raise InputError(f"the Ray cluster at {address} refuses us: {error}") from None
    except (ConnectionError, ValueError):
        raise InputError(
            f"no Ray cluster answers at RAY_ADDRESS ({address}): run `ray start --head` here, or join one with "
            "`ray start --address HEAD:6379`"
        ) from None


def this_address() -> str:
    return str(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]


def unwrap(error: T) -> T:
    """Return the error as it was raised, without Ray's wrapping."""
    return cast(T, error.cause) if isinstance(error, RayTaskError) else error
