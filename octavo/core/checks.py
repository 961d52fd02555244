"""Validation of scalar arguments. Every error names the operation, the rule and the value."""

import numbers
from collections.abc import Collection
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

FLOAT32_MAX = float(np.finfo(np.float32).max)


def _shown(value: object) -> str:
    """A value for a message. Python refuses to print an integer of thousands of digits."""
    if isinstance(value, int) and abs(value) >= 10**40:
        return f"an integer of {value.bit_length()} bits"
    return str(value) if isinstance(value, numbers.Real) else repr(value)


def integer(op: str, name: str, value: Any, least: int = 0, most: int = 2**31 - 1) -> int:
    """`value` as a Python int from `least` to `most`. A bool is refused."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{op}: {name} must be an integer; got {value!r}")
    if not least <= int(value) <= most:
        raise ValueError(f"{op}: {name} must be from {least} to {most}; got {_shown(value)}")
    return int(value)


def real(op: str, name: str, value: Any, least: float = -FLOAT32_MAX, most: float = FLOAT32_MAX) -> float:
    """`value` as a Python float from `least` to `most`, which float32 can hold."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{op}: {name} must be a number; got {value!r}")
    try:
        finite = abs(float(value)) <= FLOAT32_MAX
    except OverflowError:  # an integer that no float can hold
        finite = False
    if not finite:
        raise ValueError(f"{op}: {name} must be finite in float32; got {_shown(value)}")
    if not least <= float(value) <= most:
        rule = f"at least {least:g}" if float(value) < least else f"at most {most:g}"
        raise ValueError(f"{op}: {name} must be {rule}; got {value}")
    return float(value)


def positive(op: str, name: str, value: Any, most: float = FLOAT32_MAX) -> float:
    number = real(op, name, value, most=most)
    if number <= 0:
        raise ValueError(f"{op}: {name} must be above 0; got {value}")
    return number


def flag(op: str, name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{op}: {name} must be True or False; got {value!r}")
    return bool(value)


def one_of(op: str, name: str, value: Any, allowed: Collection[T]) -> T:
    """The member of `allowed`, which are strings, integers or None, that equals `value`."""
    if value is None or (isinstance(value, str | numbers.Integral) and not isinstance(value, bool)):
        for option in allowed:
            if value == option:
                return option
    raise ValueError(f"{op}: {name} must be one of {', '.join(map(repr, allowed))}; got {_shown(value)}")


def instance(op: str, name: str, value: Any, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"{op}: {name} must be a {kind.__name__}; got {type(value).__name__}")
    return value
