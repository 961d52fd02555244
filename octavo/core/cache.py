"""The disk cache of compiled kernels, for both back ends.

Entries are keyed on every source file that the kernel can depend on, so an edit to a callee in another file
takes effect, which Numba's own cache misses. One entry is one file, written atomically and checksummed:
processes that start cold together, or are killed, leave nothing that is loaded by mistake.
"""

import hashlib
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

DIGEST_BYTES = 32
PATIENCE = 120  # seconds to wait for a process that is compiling the same entry, and may have been suspended


def folder_path(folder: str) -> Path:
    """Where the sources of `octavo.<folder>` are."""
    spec = find_spec(f"octavo.{folder}")
    assert spec is not None
    assert spec.origin is not None
    return Path(spec.origin).parent


def _is_private(path: Path) -> bool:
    """Whether only this user can put files there: the cache holds code that will run."""
    status = path.lstat()
    return not hasattr(os, "getuid") or (status.st_uid == os.getuid() and not status.st_mode & 0o022)


@cache
def directories() -> tuple[Path, ...]:
    """Where entries are looked for, in order. New ones go to the first that can be written."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    chosen = os.environ.get("OCTAVO_CACHE_DIR") or Path(home, "octavo")
    preferred = Path(os.path.abspath(os.path.expanduser(chosen)))  # no shell expands a Dockerfile's "~"
    with suppress(OSError):
        preferred.mkdir(parents=True, exist_ok=True)
        if os.access(preferred, os.W_OK):
            return (preferred,)
    with suppress(OSError):
        fallback = Path(tempfile.gettempdir(), f"octavo-{getattr(os, 'getuid', str)()}")
        fallback.mkdir(mode=0o700, exist_ok=True)
        if _is_private(fallback):
            return preferred, fallback
    return (preferred,)


def entry_name(kind: str, name: str, target: object, sources: str) -> str:
    """Where a kernel is kept. `sources` is a digest of all the source that it can depend on."""
    key = hashlib.sha256(repr((sources, target)).encode()).hexdigest()[:20]
    return f"{kind}-{key}/{name}"


def read(entry: str) -> bytes | None:
    """The entry's bytes, or None if it is missing or damaged."""
    for directory in directories():
        with suppress(OSError):
            data = (directory / entry).read_bytes()
            if hashlib.sha256(data[DIGEST_BYTES:]).digest() == data[:DIGEST_BYTES]:
                return data[DIGEST_BYTES:]
    return None


@contextmanager
def reading(entry: str) -> Iterator[bytes | None]:
    """The entry, or None if the caller must compile and `write` it. Meanwhile others that want it wait."""
    stored = read(entry)
    with ExitStack() as held:
        if stored is None:
            from filelock import FileLock

            with suppress(OSError, NotImplementedError):  # a time-out, or nowhere to keep a lock
                held.enter_context(FileLock(directories()[-1] / f"{entry}.lock", timeout=PATIENCE))
            stored = read(entry)
        yield stored


def write(entry: str, data: bytes) -> None:
    """Store an entry if there is anywhere to; without a cache, kernels are compiled by each process."""
    for directory in directories():
        path = directory / entry
        partial = path.with_name(f"{path.name}.{os.urandom(8).hex()}.partial")
        try:
            path.parent.mkdir(exist_ok=True)
            partial.write_bytes(hashlib.sha256(data).digest() + data)
            partial.replace(path)
            return
        except OSError:
            with suppress(OSError):
                partial.unlink()


compiled: list[str] = []  # the entries that this process had to compile


def announce(entry: str) -> None:
    """Record that `entry` is about to be compiled, and explain the first such pause."""
    if not compiled:
        logging.getLogger("octavo").warning(
            "octavo: compiling kernels for this machine, which can take a minute; they are kept in %s",
            directories()[-1],
        )
    compiled.append(entry)
