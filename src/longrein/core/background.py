"""Work beside the main flow: tasks in the background, and threads for torch.

Each thread that calls torch gets a team of OpenMP workers, which lives as long as it does. Once all teams together
outnumber the cores, workers sleep between operations, and waking them doubles the time of a small one. So such work
never goes to a pool's threads, which stay.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeVar

T = TypeVar("T")


@asynccontextmanager
async def in_background(*jobs: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """They run during the block, and are then cancelled and awaited."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


@contextmanager
def own_thread() -> Iterator[Executor]:
    """It ends after the block, once its work is done."""
    thread = ThreadPoolExecutor(1, "torch")
    try:
        yield thread
    finally:
        thread.shutdown(wait=False)


async def in_own_thread(work: Callable[..., T], *arguments: Any) -> T:
    with own_thread() as thread:
        return await asyncio.get_running_loop().run_in_executor(thread, work, *arguments)
