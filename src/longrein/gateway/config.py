"""The `gateway` section."""

from typing import Annotated

from pydantic import Field

from longrein.core.settings import Settings, Url


class GatewayConfig(Settings):
    host: str = "127.0.0.1"
    """The address that the gateway listens on."""
    port: Annotated[int, Field(ge=0, le=65535)] = 0
    """The port that the gateway listens on. 0 picks a free one."""
    public_url: Url | None = None
    """The URL that agents are given, if they reach the gateway through a proxy or from another machine."""

    @property
    def is_private(self) -> bool:
        """Whether agents are given an address that only this machine reaches."""
        return not self.public_url and self.host in ("127.0.0.1", "localhost", "::1", "0.0.0.0", "::")
