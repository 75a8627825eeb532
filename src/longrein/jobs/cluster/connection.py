"""Joining the cluster, and the errors that come from it."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import ray
from ray.exceptions import RayTaskError

from longrein.core.errors import InputError


@asynccontextmanager
async def connected() -> AsyncIterator[None]:
    """To the cluster of RAY_ADDRESS, or else the one that this machine is in. A program's own connection is kept."""
    if ray.is_initialized():
        yield
        return
    address = os.environ.get("RAY_ADDRESS") or "auto"
    try:  # in a thread, since on the main one Ray would take SIGTERM for itself
        await asyncio.to_thread(ray.init, address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError):
        raise InputError(
            f"no Ray cluster answers at RAY_ADDRESS ({address}): run `ray start --head` here, or join one with "
            "`ray start --address HEAD:6379`"
        ) from None
    try:
        yield
    finally:
        await asyncio.to_thread(ray.shutdown)


def own(error: BaseException) -> BaseException:
    """As it was raised, without Ray's wrapping."""
    return error.cause if isinstance(error, RayTaskError) else error
