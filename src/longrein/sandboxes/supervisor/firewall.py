"""The rules of the `outbound` network: public IPv4 addresses are open, and others only where the config names them."""

import socket
from collections.abc import Iterable, Iterator
from ipaddress import IPv4Network, collapse_addresses

from longrein.sandboxes.supervisor import nftables as nft
from longrein.sandboxes.supervisor.wire import Firewall

NOT_PUBLIC = (
    "0.0.0.0/8",
    "10.0.0.0/8",
    "100.64.0.0/10",  # carrier-grade NAT, which clusters and VPNs use too
    "127.0.0.0/8",
    "168.63.129.16/32",  # Azure's services for the machine itself
    "169.254.0.0/16",
    "172.16.0.0/12",
    "192.0.0.0/24",
    "192.168.0.0/16",
    "198.18.0.0/15",
    "224.0.0.0/3",  # multicast, reserved and broadcast
)
LOOPBACK = 1
"""The index of the loopback device in every network namespace."""

# A reset makes `connect` fail at once. Without one it would wait for its first retry.
_REFUSALS = (nft.l4proto(socket.IPPROTO_TCP) + nft.REJECT_WITH_RESET, nft.REJECT_AS_PROHIBITED)


def guard_namespace(firewall: Firewall) -> None:
    """Filter what the programs in our network namespace send."""
    nft.replace_table("outbound", nft.OUTPUT, [nft.oif(LOOPBACK) + nft.ACCEPT, *_rules(firewall)])


def guard_bridge(bridge: str, firewall: Firewall) -> None:
    """Filter what arrives from a bridge, and nothing else on this machine. The table has the bridge's name."""
    nft.replace_table(bridge, nft.PREROUTING, [nft.not_iifname(bridge) + nft.ACCEPT, *_rules(firewall)])


def admit_only(matches: Iterable[bytes], table: str = "tests") -> None:
    """Refuse all that the programs in our network namespace send, unless it has one of these matches."""
    nft.replace_table(table, nft.OUTPUT, [*(match + nft.ACCEPT for match in matches), *_REFUSALS])


def destination(network: str, port: int | None) -> list[bytes]:
    """Return the matches for a network, or for one of its TCP and UDP ports."""
    address = nft.ip_daddr(IPv4Network(network))
    if port is None:
        return [address]
    return [address + nft.l4proto(protocol) + nft.dport(port) for protocol in (socket.IPPROTO_TCP, socket.IPPROTO_UDP)]


def _rules(firewall: Firewall) -> Iterator[bytes]:
    for network, port in firewall["open"]:
        yield from (match + nft.ACCEPT for match in destination(network, port))
    for closed in collapse_addresses(map(IPv4Network, [*NOT_PUBLIC, *firewall["closed"]])):
        yield from (nft.ip_daddr(closed) + refusal for refusal in _REFUSALS)
    yield nft.ip_daddr(IPv4Network("0.0.0.0/0")) + nft.ACCEPT
    yield from _REFUSALS


def resolve(names: Iterable[str]) -> dict[str, list[str]]:
    """Return the IPv4 addresses of each name that has any.

    Loopback is left out, since in a sandbox it is the sandbox's.
    """
    found = {}
    for name in names:
        try:
            addresses = socket.gethostbyname_ex(name)[2]
        except (OSError, UnicodeError):
            continue
        if reachable := [address for address in addresses if not address.startswith("127.")]:
            found[name] = reachable
    return found
