"""A program that stands for all that lies outside a machine, until its input closes. It needs root and `ip`.

It makes a network namespace with public-looking, private and link-local addresses, and routes them to it from the
namespace that it starts in. Each address echoes a line on both PORTS. A resolver knows NAMES, and also listens at the
address that the argument gives. It imports only the standard library, since it also runs on a Docker engine's machine
and on a Kubernetes node.
"""

import ctypes
import os
import socket
import struct
import subprocess
import sys
import threading
from contextlib import suppress

OWN = "192.0.2.1"
"""The machine's own address, which looks public."""
PUBLIC = "192.0.2.7"
MIRROR, PROXY, RESOLVER = "10.9.0.5", "10.9.0.6", "10.9.0.53"
PRIVATE = (MIRROR, PROXY, RESOLVER, "172.31.255.9", "192.168.77.9", "169.254.9.9", "100.64.9.9")
PRIVATE_6, OWN_6 = "fd09::7", "fd09::1"
PORTS = (7777, 7778)
NAMES = {"public.test": PUBLIC, "mirror.test": MIRROR, "proxy.test": PROXY}
CLONE_NEWNET = 0x40000000


def ip(*commands):
    for command in commands:
        subprocess.run(["ip", *command.split()], check=True)


def in_background(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()


def echo(listener):
    while True:
        with suppress(OSError), listener.accept()[0] as connection, connection.makefile("rb") as lines:
            connection.sendall(b"heard " + lines.readline())


def serve_echoes():
    for port in PORTS:
        in_background(echo, socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True))


def resolve(server):
    while True:
        query, client = server.recvfrom(512)
        question = query[12 : query.index(0, 12) + 5]
        address = NAMES.get(bytes(byte if byte > 32 else ord(".") for byte in question[1:-5]).decode())
        known = bool(address) and question[-4:-2] == b"\0\1"
        record = struct.pack("!HHHIH4s", 0xC00C, 1, 1, 0, 4, socket.inet_aton(address)) if known else b""
        header = query[:2] + struct.pack("!5H", 0x8180 if address else 0x8183, 1, known, 0, 0)
        server.sendto(header + question + record, client)


def serve_names(address):
    server = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    server.bind((address, 53))
    in_background(resolve, server)


def main(resolver=RESOLVER):
    libc, machine = ctypes.CDLL(None), os.open("/proc/self/ns/net", os.O_RDONLY)
    addresses, on_loopback = set(PRIVATE), resolver.startswith("127.")
    serve_echoes()
    if on_loopback:
        serve_names(resolver)
    else:
        addresses.add(resolver)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as on_the_machine:
        assert libc.unshare(CLONE_NEWNET) == 0
        ip("link set lo up", "link add type veth", "link set veth1 name to-internet")
        ip(f"link set to-internet netns {on_the_machine.pid}")
    configure("veth0", [f"{PUBLIC}/24", f"{PRIVATE_6}/64", *(f"{address}/32" for address in addresses)])
    ip(f"route add default via {OWN}")
    serve_echoes()
    if not on_loopback:
        serve_names(resolver)
    assert libc.setns(machine, CLONE_NEWNET) == 0
    configure("to-internet", [f"{OWN}/24", f"{OWN_6}/64"])
    ip(*(f"route add {address}/32 via {PUBLIC}" for address in addresses))
    os.write(1, b"ready\n")
    sys.stdin.read()


def configure(device, addresses):
    with open(f"/proc/sys/net/ipv6/conf/{device}/accept_dad", "w") as setting:
        setting.write("0")  # or an IPv6 address would be of no use for its first second
    ip(f"link set {device} up", *(f"address add {address} dev {device}" for address in addresses))


if __name__ == "__main__":
    main(*sys.argv[1:])
