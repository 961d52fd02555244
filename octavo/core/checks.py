"""Validation of scalar arguments. Every error names the operation, the rule and the value."""

import numbers
from collections.abc import Collection
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

FLOAT32_MAX = float(np.finfo(np.float32).max)


def integer(op: str, name: str, value: Any, least: int = 0, most: int = 2**31 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{op}: {name} must be an integer; got {value!r}")
    if not least <= int(value) <= most:
        raise ValueError(f"{op}: {name} must be from {least} to {most}; got {value}")
    return int(value)


def real(op: str, name: str, value: Any, least: float = -FLOAT32_MAX, most: float = FLOAT32_MAX) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{op}: {name} must be a number; got {value!r}")
    if not abs(float(value)) <= FLOAT32_MAX:
        raise ValueError(f"{op}: {name} must be finite in float32; got {value}")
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
    if value is None or (isinstance(value, str | numbers.Integral) and not isinstance(value, bool)):
        for option in allowed:
            if value == option:
                return option
    raise ValueError(f"{op}: {name} must be one of {', '.join(map(repr, allowed))}; got {value!r}")


def instance(op: str, name: str, value: Any, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"{op}: {name} must be a {kind.__name__}; got {type(value).__name__}")
    return value
