"""After Ctrl-C at any line, a cache is as before the call or as after it, and goes on working."""

import itertools
import sys
from pathlib import Path

import numpy as np
import pytest

import octavo as ov
from octavo.attention import sliding
from tests.attending import normal

CACHE_FILES = {
    "cache.py",
    "fused.py",
    "loans.py",
    "operands.py",
    "pages.py",
    "replay.py",
    "rows.py",
    "sequences.py",
    "sliding.py",
    "storage.py",
}


def interrupted(line, function, *args):
    """Call `function`, raising KeyboardInterrupt before the `line`-th line of the cache's code that it runs.

    Returns the exception, whose frames stay alive as at a prompt, or None if the call ended first.
    """
    lines = itertools.count()

    def trace(frame, event, arg):
        path = Path(frame.f_code.co_filename)
        if path.name != "contextlib.py" and (path.parent.name != "attention" or path.name not in CACHE_FILES):
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function(*args)
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.settrace(before)
    return None


def contents(cache):
    return [[x.tobytes() for x in cache.read(row)] for row in range(len(cache.lengths))]


ACTIONS = {
    "append": lambda cache, x: cache.append(x, -x, lengths=[3, 3, 1]),
    "attend": lambda cache, x: ov.fused_attention(x, x, -x, cache=cache, q_lengths=[3, 3, 1]),
    "decode": lambda cache, x: ov.fused_attention(x[:, :1], x[:, :1], -x[:, :1], cache=cache),
    "fork": lambda cache, x: cache.fork(0, 2),
    "truncate": lambda cache, x: cache.truncate([1, 4, 0]),
}


@pytest.mark.parametrize("action", ACTIONS.values(), ids=ACTIONS)
@pytest.mark.parametrize("page_size", [None, 4])
def test_an_interrupt_at_every_line(rng, action, page_size):
    prefix, new = normal(rng, 3, 7, 1, 4), normal(rng, 3, 3, 1, 4)

    def forked_cache():
        """Rows 0 and 1 share a half-full page, and row 1 will write over what row 0 holds in it."""
        cache = ov.KVCache(3, 1, 4, 16, dtype="float32", page_size=page_size)
        ACTIONS["decode"](cache, new)
        cache.reset()
        cache.append(prefix, -prefix, lengths=[7, 0, 4])
        cache.fork(0, 1)
        cache.truncate([7, 5, 4])
        return cache

    before, done = contents(forked_cache()), forked_cache()
    action(done, new)
    after = contents(done)
    assert before != after
    for line in itertools.count():
        cache = forked_cache()
        error = interrupted(line, action, cache, new)
        if error is None:
            break
        if contents(cache) == before:
            action(cache, new)
        del error
        assert contents(cache) == after, f"line {line}"
        assert cache.free_pages == done.free_pages
        cache.reset()
        full = np.arange(3 * 16 * 4, dtype=np.float32).reshape(3, 16, 1, 4)
        cache.append(full, full)  # takes every page, so none was lost or handed out twice
        assert contents(cache) == [[row.tobytes()] * 2 for row in full]
    assert line > 8


@pytest.mark.parametrize("count", [1, 100])
def test_an_interrupt_while_a_window_slides_and_its_pool_moves(rng, monkeypatch, count):
    monkeypatch.setattr(sliding, "SPARE_TOKENS", 0)
    prefix, new, later = (normal(rng, 2, tokens, 1, 4) for tokens in (68, count, 40))

    def forked_cache():
        cache = ov.KVCache(2, 1, 4, 256, dtype="float32", page_size=32, window=5)
        cache.append(prefix, -prefix, lengths=[68, 0])
        cache.fork(0, 1)
        return cache

    def action(cache):
        cache.append(new, -new)

    before = contents(forked_cache())
    done = forked_cache()
    action(done)
    after = contents(done)
    for line in itertools.count():
        cache = forked_cache()
        if interrupted(line, action, cache) is None:
            break
        if contents(cache) == before:
            action(cache)
        assert contents(cache) == after, f"line {line}"
        cache.append(later, later)
        assert contents(cache) == [[row[-5:].tobytes()] * 2 for row in later]
        cache.reset()
        assert cache.free_pages == 16
    assert line > 8
