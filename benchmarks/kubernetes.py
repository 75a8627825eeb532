"""What many pods at once cost the trainer, against a stand-in for the cluster. It says nothing of a cluster's speed.

python -m benchmarks.kubernetes [PODS]
"""

import asyncio
import multiprocessing
import os
import ssl
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import psutil

from longrein.core.sandbox import HOST, Blueprint
from longrein.sandboxes.commands import allow_many_descriptors
from longrein.sandboxes.kubernetes import Kubernetes
from tests.sandboxes.stand_in_cluster import StandInCluster, serving, write_client_files

COMMANDS, OUTPUT, QUIET = 20, 2000, 45


def serve(folder, port):
    async def run():
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(folder / "cert", folder / "key")
        async with serving(StandInCluster(), tls) as number:
            port.send(number)
            await asyncio.Future()

    allow_many_descriptors()
    asyncio.run(run())


async def measure(count, folder):
    process, phases, marks = psutil.Process(), asyncio.Barrier(count), []

    def mark():
        marks.append((time.process_time(), process.memory_info().rss, process.num_fds()))

    async def together():
        if await phases.wait() == 0:
            mark()

    async def episode(runtime):
        async with runtime.start(Blueprint(HOST)) as sandbox:
            await sandbox.expose("127.0.0.1", 1)
            await together()
            for _ in range(COMMANDS):
                assert len((await sandbox.run(["print", str(OUTPUT)], timeout=600)).output) == OUTPUT
            await together()
            await sandbox.run(["sleep", "0"], timeout=QUIET)
            await together()
            async with sandbox.isolate(["/tests"]) as tests:
                await tests.put(folder / "cert", "/tests/test.sh")
                await tests.run(["print", str(OUTPUT)])
                assert await tests.get("/logs/reward.txt", max_bytes=10) == b"1\n"

    async with Kubernetes().open() as runtime:
        await runtime.prepare(Blueprint(HOST))
        mark()
        await asyncio.gather(*(episode(runtime) for _ in range(count)))
        mark()
    start, commands, quiet, end = (after[0] - before[0] for before, after in pairwise(marks))
    print(f"{count} pods at once, against a stand-in. The trainer's CPU time and memory:")
    print(f"  to start a pod and its tunnel    {1000 * start / count:6.2f} ms")
    print(f"  for a command                    {1000 * commands / count / COMMANDS:6.2f} ms")
    print(f"  to test and delete a pod         {1000 * end / count:6.2f} ms")
    print(f"  while all wait for a command     {100 * quiet / QUIET:6.1f} % of a core")
    print(
        f"  memory for each pod              {(max(rss for _, rss, _ in marks) - marks[0][1]) / count / 1024:6.0f} KiB"
    )
    print(f"  open files                       {max(files for *_, files in marks):6}")


def main(count):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        request = "openssl req -x509 -noenc -keyout key -out cert -subj /CN=it -addext subjectAltName=IP:127.0.0.1"
        subprocess.run(request.split(), cwd=folder, check=True, capture_output=True)
        port, theirs = multiprocessing.Pipe()
        multiprocessing.Process(target=serve, args=(folder, theirs), daemon=True).start()
        authority = {"certificate-authority": str(folder / "cert")}
        os.environ.update(write_client_files(folder, f"https://127.0.0.1:{port.recv()}", **authority))
        asyncio.run(measure(count, folder))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
