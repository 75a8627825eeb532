"""boto3's clients, for async code."""

import asyncio
import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from longrein.core.errors import Fault, InputError

_AT_ONCE = 512
_LONGEST_PAUSE = 30.0
_THROTTLED = ("ThrottlingException", "ServiceQuotaExceededException", "RetryableConflictException", "SlowDown")
_TRANSIENT = ("RequestTimeout", "RequestTimeoutException", "ModelErrorException")
"""Beside the statuses 408 and 5xx. S3 gives the first with 400, and Bedrock the last with 424."""


class AwsFault(Fault):
    def __init__(self, message: str, code: str) -> None:
        super().__init__(message)
        self.code = code


class Service:
    """Retries are ours and not botocore's, so that they keep to the rate and can be cancelled."""

    def __init__(self, client: Any, threads: ThreadPoolExecutor, attempts: int, rate: float | None) -> None:
        self._client, self._threads, self._attempts = client, threads, attempts
        self._gap, self._next = 1 / rate if rate else 0.0, 0.0

    async def call(self, operation: str, *, repeatable: bool = True, **parameters: Any) -> Any:
        """What is not `repeatable` is sent again only if it was throttled. Raises AwsFault."""
        from botocore.exceptions import BotoCoreError, ClientError, ConnectionError, HTTPClientError

        for attempt in range(self._attempts):
            await asyncio.sleep(random.uniform(0.5, 1) * min(2**attempt - 1, _LONGEST_PAUSE))
            await self._turn()
            try:
                return await self._in_thread(operation, parameters, repeatable)
            except ClientError as error:
                status, code = error.response["ResponseMetadata"]["HTTPStatusCode"], error.response["Error"]["Code"]
                transient = status == 408 or status >= 500 or code in _TRANSIENT
                cause, again = str(error), status == 429 or code in _THROTTLED or (repeatable and transient)
            except BotoCoreError as error:
                cause, code, again = str(error), "", repeatable and isinstance(error, ConnectionError | HTTPClientError)
            if not again:
                break
        raise AwsFault(f"{self._client.meta.service_model.service_id}: {cause:.400}", code)

    async def _turn(self) -> None:
        self._next = max(self._next + self._gap, time.monotonic())
        await asyncio.sleep(self._next - time.monotonic())

    async def _in_thread(self, operation: str, parameters: dict[str, Any], repeatable: bool) -> Any:
        def call() -> Any:
            answer = getattr(self._client, operation)(**parameters)
            return {key: value.read() if hasattr(value, "read") else value for key, value in answer.items()}

        work = asyncio.get_running_loop().run_in_executor(self._threads, call)
        try:
            return await asyncio.shield(work)
        except asyncio.CancelledError:
            if not repeatable:  # what it starts can be stopped only once it has started
                await asyncio.gather(work, return_exceptions=True)
            work.cancel()
            raise


@contextmanager
def open_service(
    name: str,
    place: str,
    *,
    region: str | None,
    url: str | None = None,
    timeout: float = 120,
    attempts: int = 8,
    rate: float | None = None,
) -> Iterator[Service]:
    """`place` is the config's key, for messages. `rate` is in requests a second."""
    try:
        import boto3
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError
    except ImportError:
        raise InputError(f"{place}: it needs boto3: run `pip install 'longrein[aws]'`") from None
    config = Config(retries={"total_max_attempts": 1}, max_pool_connections=_AT_ONCE, read_timeout=timeout)
    try:
        client = boto3.Session().client(name, region_name=region, endpoint_url=url, config=config)
    except (BotoCoreError, ValueError) as error:
        raise InputError(f"{place}: {error}") from None
    threads = ThreadPoolExecutor(_AT_ONCE)
    try:
        yield Service(client, threads, attempts, rate)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
