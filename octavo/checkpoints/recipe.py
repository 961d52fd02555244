"""How a model's matrices are quantized, and how a saved folder records that."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from octavo.core import checks
from octavo.core.device import Device
from octavo.core.dtypes import PRECISIONS
from octavo.core.records import Array
from octavo.models.tensors import kind_of, stack_of
from octavo.quant.args import RUN, SEARCH
from octavo.quant.convert import quantize_as
from octavo.quant.format import CODE_OF_BITS, GROUP_SIZES, Format
from octavo.quant.packing import planes_of
from octavo.quant.weight import QuantizedWeight

MATRIX_KINDS = ("embed", "head", "qkv", "out", "up", "down")
SENSITIVE = ("embed", "head")
PLAIN_FIELDS = ("bits", "group_size", "keep_int8")  # all that a manifest of version 1 has
MANIFEST_VERSION = 2  # the latest
MAX_BUDGET = 64
SMALLEST_SCALE = 2.0**-16  # below this, float16 has fewer significant bits than bfloat16
FOREIGN_UNIT = 32  # columns. Even shares matter more than longer groups, which two ranks can each keep whole


def rotated_format(bits: int, group_size: int | None) -> Format:
    """The kind of format that Octavo chooses when it is left to."""
    return Format(bits, group_size, "float16", rotated=True)


def rounded(op: str, name: str, home: Device, w: Array, format: Format) -> QuantizedWeight:
    """The model's matrix `name`, rounded plainly.

    A rotated one has its scales searched even at 8 bits, which takes a tenth off the default's KL. They are
    bfloat16 if float16 is too narrow for them. An expert keeps its stack's format, however small it is.
    """
    if not format.rotated:
        return quantize_as(op, home, w, format)
    with suppress(ValueError):  # a scale overflows; or a weight is NaN, which the second try also finds
        weight = quantize_as(op, home, w, format, SEARCH)
        if stack_of(name) != name or np.abs(planes_of(weight)["scales"]).max(initial=0) >= SMALLEST_SCALE:
            return weight
    return quantize_as(op, home, w, wide_ranging(format), SEARCH)


def wide_ranging(format: Format) -> Format:
    """What `rounded` may give in place of `format`. It takes the same bytes."""
    return replace(format, scale_dtype="bfloat16") if format.rotated else format


class Recipe(NamedTuple):
    bits: int | None = 8  # None keeps the checkpoint's floats
    group_size: int | None = 64
    keep_int8: tuple[str, ...] = SENSITIVE
    rotated: bool = False
    budget: float | None = None  # the mean bits a weight. With one, `widths` replace the first three fields
    widths: Mapping[str, tuple[int, int | None]] = {}  # bits and group size, by `stack_of` a name
    precision: str = "fast"  # of the products
    foreign: str = ""  # the formats of weights that another program quantized. `bits` is then None

    def format_of(self, name: str, tied: bool) -> Format | None:
        """Vectors, routers and learned positions stay float. A tied embedding is also the head."""
        if self.bits is None or kind_of(name) not in MATRIX_KINDS:
            return None
        if self.budget is not None:
            if stack_of(name) not in self.widths:
                raise ValueError(f"the saved model's octavo.json has no width for {name}")
            return rotated_format(*self.widths[stack_of(name)])
        kinds = {kind_of(name), "head"} if tied and name == "embed" else {kind_of(name)}
        bits = 8 if kinds.intersection(self.keep_int8) else self.bits
        return rotated_format(bits, self.group_size) if self.rotated else Format(bits, self.group_size)

    def with_formats(self, formats: Mapping[str, Format]) -> "Recipe":
        """With what a budget has chosen."""
        return self._replace(widths={name: (one.bits, one.group_size) for name, one in formats.items()})

    def run_at(self, precision: str) -> "Recipe":
        return self if precision == "auto" else self._replace(precision=precision)

    @property
    def column_unit(self) -> int | None:
        """Ranks split columns at multiples of this, so that they cut no group and no rotated run."""
        if self.foreign:
            return FOREIGN_UNIT
        if self.rotated:
            return max(RUN, self.group_size or 1, *(group or 1 for _, group in self.widths.values()))
        return self.group_size if self.bits else None

    @property
    def version(self) -> int:
        """The earliest version of a saved folder that can hold it."""
        return 2 if self.rotated or self.foreign or self.bits in (5, 6) or self.group_size == 16 else 1

    def manifest(self) -> dict[str, Any]:
        """Its part of a saved folder's octavo.json."""
        precision = "int8" if self.precision == "int8" else "fast"  # "exact" is asked for each time
        if self.version > 1:
            return {"version": self.version, **self._asdict(), "precision": precision}
        plain = {"version": 1, **{name: getattr(self, name) for name in PLAIN_FIELDS}}
        return plain | {"precision": precision} if precision == "int8" else plain  # 0.1.0 ignores the key


DEFAULT = Recipe(rotated=True, precision="int8")
FLOATS = Recipe(bits=None)


def recipe_in(op: str, manifest: Mapping[str, Any]) -> Recipe:
    """The inverse of `Recipe.manifest`. What version 1 lacks has its default."""
    for key in (*PLAIN_FIELDS, "files"):
        if key not in manifest:
            raise ValueError(f"{op}: {key} is missing")
    values = Recipe()._asdict() | dict(manifest)
    widths = {}
    for name, width in checks.instance(op, "widths", values["widths"], dict).items():
        if not isinstance(width, list) or len(width) != 2:
            raise ValueError(f"{op}: the width of {name} must be [bits, group size]; got {width!r:.80}")
        widths[name] = (
            checks.one_of(op, f"the bits of {name}", width[0], CODE_OF_BITS),
            checks.one_of(op, f"the group size of {name}", width[1], GROUP_SIZES),
        )
    return Recipe(
        **_given(op, *(values[key] for key in (*PLAIN_FIELDS, "budget"))),
        rotated=checks.flag(op, "rotated", values["rotated"]),
        widths=widths,
        foreign=checks.instance(op, "foreign", values["foreign"], str),
        precision=checks.one_of(op, "precision", values["precision"], PRECISIONS),
    )


def choose_recipe(
    op: str,
    saved: Recipe | None,
    bits: int | str | None,
    group_size: int | str | None,
    keep_int8: Collection[str] | str,
    budget: float | None = None,
) -> Recipe:
    """The word "auto" means as saved, or else the default. Any other value must agree with what was saved.

    Naming any of the first three asks for a plain format, without rotation, and 16-bit activations. A saved
    model keeps its rotation.
    """
    given = _given(op, bits, group_size, keep_int8, budget)
    if budget is not None and len(given) > 1:
        name = next(iter(given))
        raise ValueError(f"{op}: a budget chooses each format, so it cannot go with {name}={given[name]!r}")
    if saved is None:
        return Recipe(**given) if given and budget is None else DEFAULT._replace(**given)
    for name, value in given.items():
        if saved.foreign:
            raise ValueError(f"{op}: the model is already quantized ({saved.foreign}); got {name}={value!r}")
        kept = "budget" if saved.budget is not None else "bits" if name == "budget" else name
        if (kept, getattr(saved, kept)) != (name, value):
            raise ValueError(
                f"{op}: the model was saved with {kept}={getattr(saved, kept)!r}; got {name}={value!r}"
            )
    return saved.run_at("fast") if given and budget is None else saved


def _given(op: str, bits: object, group_size: object, keep_int8: object, budget: object) -> dict[str, Any]:
    """The options that are not left to Octavo, checked."""
    asked: dict[str, Any] = {
        "bits": checks.one_of(op, "bits", bits, ("auto", *CODE_OF_BITS, None)),
        "group_size": checks.one_of(op, "group_size", group_size, ("auto", *GROUP_SIZES)),
    }
    if keep_int8 != "auto":
        if isinstance(keep_int8, str) or not isinstance(keep_int8, Collection):
            raise TypeError(f"{op}: keep_int8 must be a collection of names; got {keep_int8!r}")
        for kind in keep_int8:
            checks.one_of(op, "each of keep_int8", kind, MATRIX_KINDS)
        asked["keep_int8"] = tuple(kind for kind in MATRIX_KINDS if kind in keep_int8)
    if budget is not None:
        asked["budget"] = checks.positive(op, "budget", budget, MAX_BUDGET)
    return {name: value for name, value in asked.items() if value != "auto"}
