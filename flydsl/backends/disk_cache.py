"""Compiled code on disk, under a digest of all that went into it.

An entry is a checksum and some byte strings, written under a temporary name and then renamed. Whatever is wrong with an
entry or with its folder only makes it a miss.
"""

import contextlib
import functools
import hashlib
import os
import struct
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .. import environment

_LENGTH = struct.Struct("<Q")
_CHECKSUM_BYTES = 32
_WRITABLE_BY_OTHERS = 0o022


def _join(parts: Sequence[bytes]) -> bytes:
    return b"".join(_LENGTH.pack(len(part)) + part for part in parts)


def _split(data: bytes) -> list[bytes]:
    parts, start = [], 0
    while start < len(data):
        end = start + _LENGTH.size + _LENGTH.unpack_from(data, start)[0]
        parts.append(data[start + _LENGTH.size : end])
        start = end
    return parts


def _checksum(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()  # with the key, so that a renamed entry is a miss


@functools.cache
def _own_source() -> bytes:
    tree = os.walk(Path(__file__).parent.parent)
    paths = sorted(os.path.join(folder, name) for folder, _, names in tree for name in names if name.endswith(".py"))
    return hashlib.sha256(_join([Path(path).read_bytes() for path in paths if os.path.exists(path)])).digest()


def key_of(*inputs: object) -> str:
    """A name for what this version of the package makes of ``inputs``: bytes, or anything with a stable ``str``."""
    encoded = [each if isinstance(each, bytes) else str(each).encode(errors="surrogatepass") for each in inputs]
    return hashlib.sha256(_join([_own_source(), *encoded])).hexdigest()


def read(key: str, shelf: str = "") -> list[bytes] | None:
    """``shelf`` is a subfolder, for entries that are not compiled programs."""
    root = environment.cache_folder()
    if root is None:
        return None
    folder = root / shelf
    try:
        with open(folder / key, "rb") as file:
            status, data = os.fstat(file.fileno()), file.read()
    except OSError:
        return None
    checksum, body = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
    # An entry is code that this process will run. Root may have installed it, as in a container image.
    if status.st_uid not in (os.geteuid(), 0) or status.st_mode & _WRITABLE_BY_OTHERS:
        environment.logger().warning("ignoring %s, which another user owns or can change", folder / key)
        return None
    return _split(body) if checksum == _checksum(key, body) else None


def write(key: str, parts: Sequence[bytes], shelf: str = "") -> bool:
    """Returns whether the entry is now on disk."""
    root, body, temporary = environment.cache_folder(), _join(parts), None
    if root is None:
        return False
    folder = root / shelf
    try:
        for each in (root, folder):
            each.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(dir=folder, prefix=".")  # readable by this user alone
        with open(descriptor, "wb") as file:
            file.write(_checksum(key, body) + body)
        os.replace(temporary, folder / key)
    except OSError as error:
        environment.logger().info("cannot write to the cache: %s", error)
        if temporary:
            with contextlib.suppress(OSError):
                os.unlink(temporary)
        return False
    return True
