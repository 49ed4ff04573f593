"""Locks that processes on several machines share through a folder. A killed process's lock doesn't outlast it."""

import errno
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease
from filelock import Timeout as Timeout

log = logging.getLogger(__name__)

# Some clusters' file systems have no `flock`. There a lock is a file that its holder renews, or else loses.
LEASE_SECONDS = 60
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def acquire(path: Path, timeout: float = -1) -> BaseFileLock:
    """Take the lock, or raise `Timeout` after that many seconds. By default, wait for as long as it takes."""
    if lock := _flock(path, timeout):
        return lock
    lease = _lease(path)
    if _looks_expired(lease):  # machines' clocks may differ, so the lease is taken only after watching it
        log.info("Waiting %d s, to be sure that the process which left %s has ended.", LEASE_SECONDS, lease.lock_file)
        timeout = timeout if timeout < 0 else timeout + 1.5 * LEASE_SECONDS
    lease.acquire(timeout)
    return lease


@contextmanager
def holding(path: Path, timeout: float = -1) -> Iterator[None]:
    """As `acquire`, until the block ends."""
    lock = acquire(path, timeout)
    try:
        yield
    finally:
        lock.release()


def is_held(path: Path) -> bool:
    """This never waits."""
    if not path.exists():  # trying the lock would create it
        return False
    with suppress(Timeout, PermissionError):
        if lock := _flock(path, timeout=0):
            lock.release()
        elif not _looks_expired(lease := _lease(path)):
            lease.acquire(timeout=0)
            lease.release()
        return False
    return True


def _flock(path: Path, timeout: float) -> BaseFileLock | None:
    """The lock, now held; or None if the file system has no `flock`."""
    lock = FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(timeout)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        return None
    return lock


def _lease(path: Path) -> SoftFileLease:
    return SoftFileLease(f"{path}.lease", lease_duration=LEASE_SECONDS)


def _looks_expired(lease: SoftFileLease) -> bool:
    with suppress(FileNotFoundError):
        return time.time() - Path(lease.lock_file).stat().st_mtime > LEASE_SECONDS
    return False
