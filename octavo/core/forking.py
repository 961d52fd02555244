"""Surviving `os.fork`. A child has only the thread that forked, so a lock that another held stays held."""

import logging  # noqa: F401 (it must register its hooks before ours, which wait for threads that may log)
import os
import threading
import weakref
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Protocol


class Repairable(Protocol):
    def after_fork(self) -> None:
        """Make new locks, and give up whatever other threads were doing."""


LOADING = threading.RLock()  # held while a module is imported on first use

_awaited: list[AbstractContextManager[Any]] = [LOADING]
_held = ExitStack()
_repairable: weakref.WeakSet[Repairable] = weakref.WeakSet()


def hold_across_fork(lock: AbstractContextManager[Any]) -> None:
    """Make a fork wait for a re-entrant lock, around work that a child could not repair.

    The wait comes before the fork hooks of all that has been imported so far, which that work may need.
    """
    _awaited.append(lock)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_before)


def repair_after_fork(owner: Repairable) -> None:
    """Have every forked child call `owner.after_fork()`. This does not keep the owner alive."""
    _repairable.add(owner)


def _before() -> None:
    for lock in _awaited:
        _held.enter_context(lock)


def _in_parent() -> None:
    _held.pop_all().close()


def _in_child() -> None:
    _held.pop_all().close()
    for owner in list(_repairable):
        owner.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
