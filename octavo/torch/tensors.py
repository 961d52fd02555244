"""A `QuantizedWeight` as plain tensors and a string that describes them, in two forms.

Packed tensors share the weight's memory, in the layout of its device. Operators take them.
Saved tensors are copies in the layout of Octavo's files, which any device and any later release opens.
"""

import json
import weakref
from collections.abc import Mapping
from dataclasses import asdict
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from octavo.core import checks
from octavo.core.arithmetic import round_up
from octavo.core.device import device_named
from octavo.core.dispatch import Call, tensor_call, to_host
from octavo.core.libraries import ALIGNMENT
from octavo.quant import layouts
from octavo.quant.files import stored_arrays
from octavo.quant.format import FLOAT_NAMES, Format
from octavo.quant.packing import Parts, laid_out
from octavo.quant.stored import Contents, computable, contents, home_of
from octavo.quant.weight import QuantizedWeight
from octavo.torch.products import Product

VERSION = 1
SAVED_NAMES = Parts._fields  # of which a weight has those that its format needs
UNLOADED = "none"  # the layout of a weight that has no values yet


class Description(NamedTuple):
    """All that is known of a weight but for its tensors."""

    shape: tuple[int, int]
    format: Format
    layout: str
    columns: int | None = None  # the count of its stored columns, if it has an order of them

    @classmethod
    def of(cls, weight: QuantizedWeight) -> "Description":
        held = contents(weight)
        return cls(held.shape, held.format, held.layout, None if held.columns is None else len(held.columns))

    @property
    def stored_shape(self) -> tuple[int, int]:
        return self.shape if self.columns is None else (self.shape[0], self.columns)

    def text(self, **extra: str) -> str:
        return json.dumps({"version": VERSION, **self._asdict(), "format": asdict(self.format), **extra})

    def packed_outlines(self, kind: str) -> list[tuple[tuple[int, ...], torch.dtype] | None]:
        """The shapes and dtypes of the packed tensors, on a device of this kind."""
        n, k = self.stored_shape
        panels = round_up(n, layouts.ROW_UNIT) // layouts.PANEL
        return [
            ((layouts.storage_bytes(kind, n, k, self.format.bits),), torch.uint8),
            ((panels, layouts.PANEL * self.format.scaling_bytes(k)), torch.uint8),
            None if self.columns is None else ((k,), torch.int32),
        ]


@lru_cache(maxsize=1024)
def described(op: str, text: str | bytes) -> Description:
    """The inverse of `Description.text`."""
    try:
        fields = json.loads(text)
        version = checks.integer(op, "version", fields["version"], 1)
        if version <= VERSION:
            n, k = (checks.integer(op, "shape", size) for size in fields["shape"])
            columns = None if fields["columns"] is None else checks.integer(op, "columns", fields["columns"])
            return Description((n, k), Format(**fields["format"]), str(fields["layout"]), columns)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{op}: the weight's format is damaged ({type(error).__name__}: {error})") from None
    raise ValueError(
        f"{op}: the weight has version {version}, newer than this Octavo's {VERSION}; upgrade Octavo"
    )


class Packed(NamedTuple):
    """A weight as the operators take it."""

    codes: torch.Tensor
    scales: torch.Tensor  # with the offsets
    columns: torch.Tensor | None
    description: str


# By the id of a tensor of codes: the weight that it was last seen as a part of, and how to recognise that.
_known: dict[int, tuple[Product, tuple[object, ...], weakref.ref]] = {}


def _remember(packed: Packed, weight: QuantizedWeight) -> Product:
    product = Product(weight)
    key = id(packed.codes)
    known = _known  # which outlasts this module's names when the interpreter exits
    known[key] = (product, _marks(*packed), weakref.ref(packed.codes, lambda _: known.pop(key, None)))
    return product


def _marks(
    codes: torch.Tensor, scales: torch.Tensor, columns: torch.Tensor | None, description: str
) -> tuple[object, ...]:
    return codes.data_ptr(), scales.data_ptr(), None if columns is None else columns.data_ptr(), description


def packed_tensors(weight: QuantizedWeight) -> Packed:
    """Tensors over the memory that `weight` computes with."""
    weight = computable(weight)
    held = contents(weight)
    with torch.inference_mode(False), tensor_call("a weight", held.home) as call:
        codes, scales, *columns = map(call.result, held.arrays)
    packed = Packed(codes, scales, next(iter(columns), None), Description.of(weight).text())
    _remember(packed, weight)
    return packed


def packed_product(
    op: str, codes: torch.Tensor, scales: torch.Tensor, columns: torch.Tensor | None, description: str
) -> Product:
    """With the weight over these tensors' memory. They are checked the first time that they come together."""
    known = _known.get(id(codes))
    if known is not None and known[1] == _marks(codes, scales, columns, description):
        return known[0]
    packed = Packed(codes, scales, columns, description)
    return _remember(packed, _checked_view(op, packed))


def _checked_view(op: str, packed: Packed) -> QuantizedWeight:
    """Kernels trust their pointers, and these tensors may come from anywhere."""
    shape, format, layout, _ = description = described(op, packed.description)
    if layout == UNLOADED:
        raise ValueError(
            f"{op}: the weight has no values, since it was on the meta device; load a state dict"
        )
    if layout != packed.codes.device.type:
        raise ValueError(
            f"{op}: the weight is packed for {layout}, but its tensors are on {packed.codes.device}; "
            "move the module with its own `to`, and export it again if it was exported"
        )
    arrays = []
    with Call(op) as call:
        for name, tensor, wanted in zip(
            Packed._fields, packed[:3], description.packed_outlines(layout), strict=False
        ):
            got = None if tensor is None else (tuple(tensor.shape), tensor.dtype)
            if got != wanted:
                raise ValueError(f"{op}: the packed {name} must be {wanted}; got {got}")
            if tensor is not None and (not tensor.is_contiguous() or tensor.data_ptr() % ALIGNMENT):
                raise ValueError(f"{op}: the packed {name} must be contiguous and aligned; clone them")
            # A view of the tensor itself would keep it, and so its entry in `_known`, alive for ever.
            arrays.append(None if tensor is None else call.array(name, tensor.detach()))
        codes, scales, columns = arrays
        if columns is not None:
            order = call.device.download(columns)
            if not np.array_equal(np.sort(order[order != -1]), np.arange(shape[1])):
                raise ValueError(f"{op}: the packed columns must name each of {shape[1]} inputs once")
        return QuantizedWeight(
            Contents(call.device, layout, codes, scales, shape, format.code, format, columns)
        )


def saved_tensors(weight: QuantizedWeight, dtype: torch.dtype | None = None) -> dict[str, torch.Tensor]:
    """New tensors on the weight's device, by some of `SAVED_NAMES`.

    "format" is the description in UTF-8, with the `dtype` of the float weight that this one stands for.
    """
    extra = {} if dtype is None else {"dtype": str(dtype).removeprefix("torch.")}
    text = Description.of(weight)._replace(layout="plain").text(**extra)
    arrays = {"format": np.frombuffer(bytearray(text, "utf-8"), np.uint8), **stored_arrays(weight)}
    with tensor_call("state_dict", device_named("state_dict", "cpu")) as call:
        return {name: call.result(array).to(home_of(weight).name) for name, array in arrays.items()}


def saved_weight(op: str, tensors: Mapping[str, torch.Tensor], device: torch.device) -> QuantizedWeight:
    """The inverse of `saved_tensors`, on `device`. It shares nothing with them."""

    def array(name: str) -> np.ndarray:
        if name not in tensors:
            raise ValueError(f"{op}: the saved weight lacks its {name}")
        return to_host(op, name, checks.instance(op, name, tensors[name], torch.Tensor).detach())

    shape, format, layout, columns = description = described(op, array("format").tobytes())
    n, k = description.stored_shape
    codes = array("codes")
    wanted = ("plain", "int8" if format.bits == 8 else "uint8", (n, layouts.plain_row_bytes(k, format.bits)))
    if (got := (layout, codes.dtype.name, codes.shape)) != wanted:
        raise ValueError(f"{op}: the saved codes must be {wanted}; got {got}")
    planes = {name: array(name) for name in format.planes}
    order = None if columns is None else array("columns")
    home = device_named(op, str(device))
    with home.current():
        held = laid_out(op, home, "plain", home.upload(codes).view(np.uint8), (n, k), format, planes, order)
    if held.shape != shape:
        raise ValueError(f"{op}: the saved columns name {held.shape[1]} inputs, not {shape[1]}")
    return QuantizedWeight(held)


def saved_dtype(op: str, tensors: Mapping[str, torch.Tensor]) -> torch.dtype | None:
    """That which `saved_tensors` was given. The tensors must have passed `saved_weight`."""
    name = json.loads(to_host(op, "format", tensors["format"]).tobytes()).get("dtype")
    return (
        None if name is None else getattr(torch, checks.one_of(op, "dtype", name, (*FLOAT_NAMES, "float64")))
    )
