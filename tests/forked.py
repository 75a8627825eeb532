"""The real command, forked from a process that has imported torch and transformers, which take most of its time."""

import multiprocessing
import os
import signal
import sys

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.preloaded"])


def forked(folder, arguments, stdout, stderr):
    """A started Process, whose output goes to the two files."""
    process = _CONTEXT.Process(target=_main, args=[folder, [*map(str, arguments)], stdout, stderr, dict(os.environ)])
    process.start()
    return process


def _main(folder, arguments, stdout, stderr, environment):
    from longrein.cli import main

    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for number, path in enumerate([stdout, stderr], 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv = ["longrein", *arguments]
    main()
