"""Makes folders in a run that stay under the control of the run's owner."""

import os
import stat
import struct
from contextlib import suppress

from watcher.files.kept import opened

# Linux's form of an access control list: a version, then entries in the order of their tags.
_ACL, _ACL_VERSION = "system.posix_acl_access", 2
_OWNER, _USER, _GROUP, _MASK, _OTHERS = 0x01, 0x02, 0x04, 0x10, 0x20
_NOBODY = 0xFFFFFFFF


def make_shared_folder(path: str, like: os.stat_result, parent: int | None = None) -> None:
    """Make a folder that the owner of `like` can read and delete, whichever user watcher is."""
    try:
        os.mkdir(path, 0o700, dir_fd=parent)
    except FileExistsError:
        return
    mode = stat.S_IMODE(like.st_mode) | 0o700
    with opened(path, parent) as folder:
        with suppress(OSError):
            os.fchown(folder, like.st_uid if os.geteuid() == 0 else -1, like.st_gid)
        with suppress(OSError):
            os.fchmod(folder, mode)
            made = os.fstat(folder)
            if made.st_uid != like.st_uid and not _grant(folder, like.st_uid, mode):
                os.fchmod(folder, mode | (0o070 if made.st_gid == like.st_gid else 0))


def _grant(folder: int, user: int, mode: int) -> bool:
    entries = (
        (_OWNER, 7, _NOBODY),
        (_USER, 7, user),
        (_GROUP, mode >> 3 & 7, _NOBODY),
        (_MASK, 7, _NOBODY),
        (_OTHERS, mode & 7, _NOBODY),
    )
    acl = struct.pack("<I", _ACL_VERSION) + b"".join(struct.pack("<HHI", *e) for e in entries)
    try:
        os.setxattr(folder, _ACL, acl)
    except OSError:  # a filesystem without them; the group is the next best
        return False
    return True
