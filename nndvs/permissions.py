"""File permissions that make an output no more readable than its inputs."""

import os
import stat
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nndvs.errors import OutputError

_ACL_HEADER_BYTES = 4
_GROUP_AND_OTHER_READ = stat.S_IRGRP | stat.S_IROTH


@dataclass(frozen=True)
class Permissions:
    """`acl` is the POSIX access ACL in Linux's extended attribute format, and empty for a file with none."""

    mode: int
    group_id: int
    acl: bytes

    @property
    def is_world_readable(self) -> bool:
        entries = struct.iter_unpack("<HHI", self.acl[_ACL_HEADER_BYTES:])
        has_read_bits = self.mode & _GROUP_AND_OTHER_READ == _GROUP_AND_OTHER_READ
        return has_read_bits and all(bits & stat.S_IROTH for _, bits, _ in entries)

    def get_denied_bits(self, output: "Permissions") -> int:
        """Return the mode bits to clear on `output`, so that it has no reader that this file lacks."""
        if self.is_world_readable:
            return 0
        if (self.group_id, self.acl) != (output.group_id, output.acl):
            return stat.S_IRWXG | stat.S_IRWXO  # The same bits would apply to different users.
        return (0 if self.mode & stat.S_IRGRP else stat.S_IRWXG) | (0 if self.mode & stat.S_IROTH else stat.S_IRWXO)


def read_permissions(path: Path) -> Permissions:
    """Return the mode, group and ACL of `path`."""
    status = path.stat()
    acl = b""
    if sys.platform == "linux":
        with suppress(OSError):  # The file has no ACL, or its file system has no extended attributes.
            acl = os.getxattr(path, "system.posix_acl_access")
    return Permissions(stat.S_IMODE(status.st_mode), status.st_gid, acl)


def restrict_permissions(path: Path, limits: Iterable[Permissions]) -> None:
    """Clear the group's and others' bits of the file or directory `path`, unless they can read each of `limits`.

    It sets no bit, so the umask still applies, and it does not change the owner's bits. Raises `OutputError` if the
    file system rejects the mode.
    """
    current = read_permissions(path)
    mode = current.mode
    for limit in limits:
        mode &= ~limit.get_denied_bits(current)
    if mode == current.mode:
        return
    try:
        path.chmod(mode)
    except OSError as error:
        raise OutputError(
            f"An input is private, and the output's file system refuses mode {mode:o}: {error.strerror}. "
            "Write to a file system with Unix permissions, or make the input readable with chmod a+r."
        ) from error
