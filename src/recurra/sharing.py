"""Sharing work between threads, in ways that survive a fork."""

import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


# Other libraries' locks that a finaliser may take, and so a thread that holds one of ours.
innermost_locks: list[Any] = []


def fork_safe_lock() -> threading.Lock:
    """A lock that a fork waits for, so that no child starts with it held."""
    lock = threading.Lock()
    _around_forks(lock.acquire, lock.release)
    return lock


def _around_forks(acquire: Callable[[], object], release: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=acquire, after_in_parent=release, after_in_child=release)


# What is registered first is acquired last.
_around_forks(
    lambda: [each.acquire() for each in innermost_locks],
    lambda: [each.release() for each in innermost_locks],
)


class lazy(Generic[Value]):
    """`functools.cached_property` without the lock that it has in Python 3.11.

    That lock is shared by all instances, and a child forked while it is held hangs. Two threads may
    both compute the value; both then get the first.
    """

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute = compute

    def __get__(self, instance: object, owner: object) -> Value:
        value: Value = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value


class Recent(dict[Key, Value]):
    """A cache that is as quick to read as a dict and needs no lock. When full, it starts again."""

    def __init__(self, most: int) -> None:
        self._most = most

    def keep(self, key: Key, value: Value) -> None:
        if len(self) >= self._most:
            self.clear()
        self[key] = value
