"""What runs in a pod's container `programs`, under the Python of the image `host`.

It is sent there with the `supervisor` package and the tunnel's endpoint, and may import only those and the standard
library. The bridge takes the trainer's calls from one stream, and has a supervisor run the sandbox, as on bubblewrap.
"""

HOLDS_THE_FILES = ("/bin/sh", "-c", "read _", "longrein-files")
"""The command of a container that holds a service's files. The service's id follows, and by that we find it."""
AGENT, TESTS = "agent", "tests"
"""The ids of the agent's service, and of the tests that run in it."""
