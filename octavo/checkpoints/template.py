"""Rendering a chat template, which is a program that came with the model: in a sandbox, and within limits.

jinja2's sandbox keeps a template from reaching Python, but lets it loop and allocate without bound. So each
turn of a loop and each call counts as a step, and whatever can build a long value is checked for its size.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sized
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from functools import wraps
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from octavo.checkpoints.messages import Conversation

MAX_STEPS = 100_000  # besides `COPIES` for each character of the messages
MAX_SIZE = 1 << 20  # characters or items of any value, besides `COPIES` of the messages
COPIES = 8
STEP_SIZE = 4096  # a step that makes a value counts once more for each this much of it
MAX_NUMBER_BITS = 4096
SIZED_BY_A_NUMBER = {"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice", "tojson"}


@dataclass
class _Budget:
    most_size: int
    most_steps: int
    steps: int = 0


_budget: ContextVar[_Budget] = ContextVar("budget")


def _spend(size: int = 0) -> None:
    """Count a step that makes a value of `size`."""
    budget = _budget.get()
    budget.steps += 1 + size // STEP_SIZE
    if size > budget.most_size:
        raise ValueError(f"it makes a value longer than the limit of {budget.most_size}")
    if budget.steps > budget.most_steps:
        raise ValueError(f"it takes more than the limit of {budget.most_steps} steps")


def _size(value: Any) -> int:
    return len(value) if isinstance(value, Sized) else 0


def _checked(value: Any) -> Any:
    _spend(_size(value))
    return value


def _counted(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _spend()
        yield item


def _widest_field(form: Any) -> int:
    """The largest width that a format string asks for."""
    fields = re.findall(r"%[-+ #0]*\d*\.?\d*|\{[^{}]*:[^{}]*\}", form) if isinstance(form, str) else []
    return max(map(int, re.findall(r"\d+", " ".join(fields))), default=0)


def _foresee(name: str, subject: Any, arguments: list[Any]) -> None:
    """Refuse a method or a filter that would build too much in one go, before it does."""
    if name in SIZED_BY_A_NUMBER:
        _spend(max((argument for argument in arguments if isinstance(argument, int)), default=0))
    elif name == "format":
        _spend(_widest_field(subject))
    elif name == "replace" and isinstance(subject, str) and len(arguments) > 1:
        _spend(subject.count(str(arguments[0])) * _size(arguments[1]))
    elif name == "join" and arguments:
        _spend(_size(subject) * _size(arguments[0]))


def _limited_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = int(hasattr(function, "jinja_pass_arg"))  # such a filter gets a context before its subject

    @wraps(function)
    def limited(*args: Any, **keywords: Any) -> Any:
        _foresee(name, args[first], [*args[first + 1 :], *keywords.values()])
        return _checked(function(*args, **keywords))

    return limited


class _Metering(NodeTransformer):
    """Sends loops and `~`, which the sandbox has no hooks for, through filters that count."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = nodes.Filter(node.iter, "_counted", [], [], None, None, lineno=node.lineno)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        return nodes.Filter(self.generic_visit(node), "_checked", [], [], None, None, lineno=node.lineno)


class _Generation(Extension):
    """Marks the assistant's part for training, and renders as its contents."""

    tags = {"generation"}  # noqa: RUF012 (jinja2 declares it)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "**", "%"])

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > MAX_NUMBER_BITS:
                raise ValueError(f"it makes a number longer than the limit of {MAX_NUMBER_BITS} bits")
        elif operator == "*" and isinstance(left, int) != isinstance(right, int):
            _spend(left * _size(right) if isinstance(left, int) else _size(left) * right)
        elif operator == "%":
            _spend(_widest_field(left))
        return _checked(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **keywords: Any) -> Any:
        method = getattr(function, "__wrapped__", function)
        _foresee(
            getattr(method, "__name__", ""), getattr(method, "__self__", None), [*args, *keywords.values()]
        )
        return _checked(super().call(context, function, *args, **keywords))

    def concat(self, pieces: Iterable[str]) -> str:
        """Joins all output, that of macros and `set` blocks too."""
        kept = []
        size = 0
        for piece in pieces:
            kept.append(piece)
            size += len(piece)
            if size > _budget.get().most_size:
                break
        _spend(size)
        return "".join(kept)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


class ChatTemplate:
    """A template with the extensions, globals and filters that transformers gives one."""

    def __init__(self, source: str) -> None:
        extensions: list[Any] = ["jinja2.ext.loopcontrols", _Generation]
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=extensions, optimized=False)
        del sandbox.globals["lipsum"]
        sandbox.globals["raise_exception"] = _refuse
        sandbox.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(
            value, **{"ensure_ascii": False, **options}
        )
        sandbox.filters = {
            name: _limited_filter(name, function) for name, function in sandbox.filters.items()
        }
        sandbox.filters.update(_counted=_counted, _checked=_checked)
        tree = _Metering().visit(sandbox.parse(source))
        self._template = sandbox.from_string(tree.set_environment(sandbox))

    def render(self, conversation: Conversation, special_tokens: dict[str, Any]) -> str:
        """The messages, and the start of the answer."""
        size = len(json.dumps(conversation, ensure_ascii=False))
        token = _budget.set(_Budget(MAX_SIZE + COPIES * size, MAX_STEPS + COPIES * size))
        try:
            settings = {**conversation._asdict(), "add_generation_prompt": True, "documents": None}
            return self._template.render(**settings, **special_tokens)
        finally:
            _budget.reset(token)
