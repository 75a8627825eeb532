"""A root folder as an OCI image, and a registry on loopback that serves it."""

import hashlib
import json
import os
import subprocess
from contextlib import asynccontextmanager

from aiohttp import web


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def described(kind, data):
    return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": digest(data), "size": len(data)}


def image_of(root):
    """Its manifest, its settings and its one layer."""
    layer = subprocess.check_output(["tar", "--owner=0", "--group=0", "-C", root, "-c", "."])
    settings = {"os": "linux", "rootfs": {"type": "layers", "diff_ids": [digest(layer)]}}
    settings["architecture"] = {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]
    config = json.dumps({**settings, "config": {"Env": ["PATH=/bin", "FROM=image"], "WorkingDir": "/saved"}}).encode()
    manifest = {"schemaVersion": 2, "config": described("config.v1+json", config)}
    return json.dumps({**manifest, "layers": [described("layer.v1.tar", layer)]}).encode(), config, layer


@asynccontextmanager
async def registry(image):
    """Gives its address. Every name is this image."""

    async def serve(request):
        if "/manifests/" in request.path:
            return web.Response(body=image[0], content_type="application/vnd.oci.image.manifest.v1+json")
        return web.Response(body={digest(blob): blob for blob in image}.get(request.path.rpartition("/")[2], b"{}"))

    runner = web.ServerRunner(web.Server(serve))
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()
