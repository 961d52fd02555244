"""`Settings`: the values of a config.json, each checked as a family reads it."""

from collections.abc import Mapping
from typing import Any, NoReturn, TypeVar

from octavo.core import checks

T = TypeVar("T")


class Settings:
    """An absent key has the family's default. A null has the `default` of the call that reads it.

    As in transformers, a key that nothing reads changes nothing.
    """

    def __init__(self, op: str, values: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        self.op = op  # starts every error
        self._values = {**defaults, **values}

    def refuse(self, cause: str) -> NoReturn:
        raise ValueError(f"{self.op}: {cause}")

    def get(self, key: str, default: Any = None) -> Any:
        """The value, unchecked."""
        value = self._values.get(key)
        return default if value is None else value

    def spelling(self, *keys: str) -> str:
        """The first of several keys for one setting that has a value, or else the last."""
        return next((key for key in keys if self.get(key) is not None), keys[-1])

    def size(self, key: str, default: int | None = None, *, least: int = 1, most: int = 2**30) -> int:
        return checks.integer(self.op, key, self._needed(key, default), least, most)

    def optional_size(self, key: str) -> int | None:
        return None if self.get(key) is None else self.size(key)

    def number(self, key: str, default: float | None = None) -> float:
        """Zero or more."""
        return checks.real(self.op, key, self._needed(key, default), 0)

    def positive(self, key: str, default: float | None = None) -> float:
        return checks.positive(self.op, key, self._needed(key, default))

    def optional_positive(self, key: str) -> float | None:
        return None if self.get(key) is None else self.positive(key)

    def flag(self, key: str, default: bool = False) -> bool:
        return checks.flag(self.op, key, self.get(key, default))

    def choice(self, key: str, meanings: Mapping[str, T], default: str | None = None) -> T:
        return meanings[checks.one_of(self.op, key, self._needed(key, default), meanings)]

    def mapping(self, key: str) -> dict[str, Any]:
        return dict(checks.instance(self.op, key, self.get(key, {}), dict))

    def sequence(self, key: str, default: list[Any] | None = None) -> list[Any]:
        return checks.instance(self.op, key, self._needed(key, default), list)

    def _needed(self, key: str, default: object) -> Any:
        value = self.get(key, default)
        if value is None:
            self.refuse(f"{key} is missing")
        return value
