"""Prove that processes, perhaps on several machines, read the same bytes, without reading them.

Each file gets a value called its place. Two files with equal places are one file, or two downloads
of one blob from the Hub. Unequal places prove nothing: the files may be faithful copies, and only
their contents can tell.
"""

import contextlib
import functools
import os
import re
import secrets
from pathlib import Path

from paraminit.weights.pinning import Version

_HUB_BLOB = re.compile(r"/blobs/([0-9a-f]{64})$")
# On these file systems, a file has the same inode number on every machine that mounts it.
_NETWORK_FILE_SYSTEMS = {"nfs", "nfs4", "lustre", "gpfs", "ceph", "beegfs", "wekafs"}


def place_of_file(path: Path, version: Version) -> object:
    """Return a file's place: its Hub blob and size, or else its volume, inode, size and time."""
    if blob := _HUB_BLOB.search(path.resolve().as_posix()):
        return blob[1], version.size
    return _volume(version.device), version.inode, version.size, version.modified_ns


@functools.cache
def _volume(device: int) -> object:
    """Identify a file system: a network mount by its source, and a local one by boot and device."""
    number = f"{os.major(device)}:{os.minor(device)}"
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            mount, _, file_system = line.partition(" - ")
            kind, source, *_ = file_system.split(" ")
            if mount.split()[2] == number and kind in _NETWORK_FILE_SYSTEMS:
                return kind, source
        return Path("/proc/sys/kernel/random/boot_id").read_text(), device
    return secrets.token_hex(16)  # a system without /proc, where no two processes are equated
