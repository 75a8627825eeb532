"""boto3's clients, for async code."""

import asyncio
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from longrein.core.errors import InputError
from longrein.system.extras import require_extra
from longrein.system.retries import ApiFault, with_retries

_AT_ONCE = 512
_THROTTLED = ("ThrottlingException", "ServiceQuotaExceededException", "RetryableConflictException", "SlowDown")
_TRANSIENT = ("RequestTimeout", "RequestTimeoutException", "ModelErrorException")
"""These are retried, as are the statuses 408 and 5xx. S3 gives the first with 400, Bedrock the last with 424."""


class Service:
    """Retries are ours and not botocore's, so that they keep to the rate and can be cancelled."""

    def __init__(self, client: Any, threads: ThreadPoolExecutor, attempts: int, rate: float | None) -> None:
        self._client, self._threads, self._attempts = client, threads, attempts
        self._gap, self._next = 1 / rate if rate else 0.0, 0.0

    async def call(self, operation: str, *, repeatable: bool = True, **parameters: Any) -> Any:
        """What is not `repeatable` is sent again only if it was throttled. Raises ApiFault."""
        from botocore.exceptions import BotoCoreError, ClientError, ConnectionError, HTTPClientError

        async def send() -> Any:
            await self._turn()
            try:
                return await self._in_thread(operation, parameters, repeatable)
            except ClientError as error:
                status, code = error.response["ResponseMetadata"]["HTTPStatusCode"], error.response["Error"]["Code"]
                cause, is_down = str(error), status >= 500 or status == 408 or code in _TRANSIENT
            except BotoCoreError as error:
                cause, status, code, is_down = str(error), 0, "", isinstance(error, ConnectionError | HTTPClientError)
            again = status == 429 or code in _THROTTLED or (repeatable and is_down)
            raise ApiFault(f"{self._client.meta.service_model.service_id}: {cause:.400}", code, transient=again)

        return await with_retries(send, self._attempts)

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
    require_extra("aws", "boto3", place)
    import boto3
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError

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
