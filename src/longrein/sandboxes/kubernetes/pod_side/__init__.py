"""What runs in a pod's container `programs`, under the Python of the image `host`.

It is sent there with the `supervisor` package and the tunnel's endpoint, and may import only those and the standard
library. The bridge takes the trainer's calls from one stream, and has a supervisor run the sandbox, as on bubblewrap.
"""

HOLDS_THE_FILES = ("/bin/sh", "-c", "read _", "longrein-files")
"""The command of the container `files`, by which we find it."""
