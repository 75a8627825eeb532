"""The `apptainer` command."""

import os
from dataclasses import dataclass
from pathlib import Path

from longrein.core.sandbox import assigned

# By default Apptainer shares nearly all of the host, and a site's settings may add more.
_ISOLATION = (
    "--containall --no-init --no-eval --no-mount=home,cwd,tmp,sys,hostfs,bind-paths --net --network=none --cwd=/"
)
# One user, who is root inside. The `fakeroot` command would only reach process 1.
_AS_USER = "--userns --fakeroot --ignore-subuid --ignore-fakeroot-command"
# Root may write these without any capability, and they are the host's.
_AS_ROOT = "--no-privs --bind=/proc/sys:/proc/sys:ro --bind=/proc/irq:/proc/irq:ro --bind=/proc/bus:/proc/bus:ro"


@dataclass(frozen=True)
class Command:
    program: str
    scratch: Path

    @property
    def exec(self) -> list[str]:
        """The start of a command line that runs a program apart from the host."""
        privileges = _AS_USER.split() if os.geteuid() else _AS_ROOT.split()
        if os.geteuid() == 0 and os.path.exists("/proc/sysrq-trigger"):
            privileges.append("--bind=/dev/null:/proc/sysrq-trigger:ro")
        if os.geteuid() != 0 and not os.access("/dev/fuse", os.R_OK | os.W_OK):
            privileges.append("--unsquash")  # An ordinary user has no other way to mount a SIF.
        return [self.program, "--silent", "exec", *_ISOLATION.split(), *privileges]

    @property
    def env(self) -> dict[str, str]:
        """Not the user's environment, in which `APPTAINER_BIND` and its like would open the sandbox."""
        kept = assigned(["PATH", "LD_LIBRARY_PATH"])
        return {**kept, "APPTAINER_TMPDIR": str(self.scratch), "APPTAINER_CONFIGDIR": str(self.scratch / "settings")}
