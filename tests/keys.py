"""Checking that an operation's plans are keyed on every one of its arguments."""

import inspect

from octavo.core.repeat import Repeat


def assert_every_argument_is_in_the_key(function, monkeypatch):
    """Call `function` with a distinct object for each parameter, and see that `Repeat` is given them all."""

    class Seen(Exception):
        pass

    def spy(self, *arguments):
        raise Seen(*arguments)

    given = {name: object() for name in inspect.signature(function).parameters}
    with monkeypatch.context() as patch:
        patch.setattr(Repeat, "__init__", spy)
        try:
            function(**given)
        except Seen as seen:
            missing = [name for name, value in given.items() if not any(value is a for a in seen.args)]
            assert not missing, f"{missing} are not in the key of {function.__name__}"
        else:
            raise AssertionError(f"{function.__name__} has no key")


def count_replays(monkeypatch):
    """A list that gains an item whenever a call is replayed."""
    replays = []
    run = Repeat.run
    monkeypatch.setattr(Repeat, "run", lambda self: replays.append(None) or run(self))
    return replays
