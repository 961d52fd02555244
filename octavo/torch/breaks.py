"""Keeping `torch.compile` out of Octavo's own functions, which work on addresses and would crash it."""

import inspect
from collections.abc import Iterable
from typing import Any

from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

SKIP_WITH_CALLEES = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)


def break_graphs_at(values: Iterable[object]) -> None:
    """Have a compiled caller run these functions, and the methods of these classes, as they are.

    `torch.compiler.disable` does the same through a wrapper, which those who hold a function already would
    not get. It also imports the compiler, which takes seconds.
    """
    for value in values:
        members: list[tuple[str, Any]] = (
            inspect.getmembers(value) if inspect.isclass(value) else [("", value)]
        )
        for _, member in members:
            function = inspect.unwrap(getattr(member, "__func__", member))
            if inspect.isfunction(function) and function.__module__.startswith("octavo."):
                vars(function)["_torchdynamo_disable"] = True  # so that it is not inlined
                set_code_exec_strategy(function.__code__, SKIP_WITH_CALLEES)
