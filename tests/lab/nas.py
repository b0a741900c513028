"""One folder of this machine, mounted on several running hosts as a NAS would be."""

import sys

from .host import Host
from .system import STATE, run

# open_tree copies the mount here, and move_mount attaches the copy in the host's namespace.
ATTACH = """
import ctypes, os, sys
libc = ctypes.CDLL(None, use_errno=True)
source, namespace, target = map(os.fsencode, sys.argv[1:])
def checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
tree = checked(libc.syscall(428, -100, source, 1))
checked(libc.setns(os.open(namespace, os.O_RDONLY), 0))
checked(libc.syscall(429, tree, b"", -100, target, 4))
"""
FOLDER = STATE / "nas"


def mount(host: Host, target: str) -> None:
    FOLDER.mkdir(exist_ok=True)
    host.ssh('mkdir -p "$1"', target)
    run(sys.executable, "-Ic", ATTACH, FOLDER, host.path("/").parent / "ns/mnt", target)
