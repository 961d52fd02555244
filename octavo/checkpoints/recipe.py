"""How a model's matrices are quantized."""

from collections.abc import Collection
from typing import Any, NamedTuple

from octavo.core import checks
from octavo.models.tensors import kind_of
from octavo.quant.weight import GROUP_SIZES

MATRIX_KINDS = ("embed", "head", "qkv", "out", "up", "down")
SENSITIVE = ("embed", "head")


class Recipe(NamedTuple):
    bits: int | None = 8  # None keeps the checkpoint's floats
    group_size: int | None = 64
    keep_int8: tuple[str, ...] = SENSITIVE

    def bits_of(self, name: str, tied: bool) -> int | None:
        """Vectors and learned positions stay float. A tied embedding is also the head."""
        kinds = {kind_of(name), "head"} if tied and name == "embed" else {kind_of(name)}
        if self.bits is None or kind_of(name) not in MATRIX_KINDS:
            return None
        return 8 if kinds.intersection(self.keep_int8) else self.bits


def choose_recipe(
    op: str,
    saved: Recipe | None,
    bits: int | str | None,
    group_size: int | str | None,
    keep_int8: Collection[str] | str,
) -> Recipe:
    """The word "auto" means as saved, or else the default. Any other value must agree with what was saved."""
    asked = {
        "bits": checks.one_of(op, "bits", bits, ("auto", 8, 4, None)),
        "group_size": checks.one_of(op, "group_size", group_size, ("auto", *GROUP_SIZES)),
        "keep_int8": keep_int8,
    }
    if keep_int8 != "auto":
        if isinstance(keep_int8, str) or not isinstance(keep_int8, Collection):
            raise TypeError(f"{op}: keep_int8 must be a collection of names; got {keep_int8!r}")
        for kind in keep_int8:
            checks.one_of(op, "each of keep_int8", kind, MATRIX_KINDS)
        asked["keep_int8"] = tuple(kind for kind in MATRIX_KINDS if kind in keep_int8)
    given: dict[str, Any] = {name: value for name, value in asked.items() if value != "auto"}
    for name, value in given.items():
        if saved is not None and getattr(saved, name) != value:
            raise ValueError(
                f"{op}: the model was saved with {name}={getattr(saved, name)!r}; got {name}={value!r}"
            )
    return (saved or Recipe())._replace(**given)
