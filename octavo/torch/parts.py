"""`WeightParts`: the submodule in which a quantized layer keeps its weight. Tied layers share one."""

import weakref
from collections.abc import Callable
from typing import Any, Self

import torch

from octavo.quant.format import Format
from octavo.quant.weight import QuantizedWeight
from octavo.torch.products import Product
from octavo.torch.tensors import (
    SAVED_NAMES,
    UNLOADED,
    Description,
    Packed,
    described,
    packed_product,
    packed_tensors,
    saved_dtype,
    saved_tensors,
    saved_weight,
)

OP = "a quantized layer"
BUFFERS = ("packed_codes", "packed_scales", "packed_columns")


class WeightParts(torch.nn.Module):
    """Its buffers are the packed tensors, which kernels read and graphs record. Its state is the saved ones.

    `dtype` is that of the float weight that it stands for, and follows `to` as that would.
    """

    def __init__(self, packed: Packed, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self._hold(packed)

    @classmethod
    def of(cls, weight: QuantizedWeight, dtype: torch.dtype) -> Self:
        return cls(packed_tensors(weight), dtype)

    @classmethod
    def unloaded(cls, shape: tuple[int, int], format: Format, dtype: torch.dtype) -> Self:
        """On the meta device, waiting for a state dict."""
        return cls(_unloaded(Description(shape, format, UNLOADED), torch.device("meta")), dtype)

    def _hold(self, packed: Packed) -> None:
        *tensors, self.description = packed
        self.shape = described(OP, self.description).shape
        for name, tensor in zip(BUFFERS, tensors, strict=True):
            self.register_buffer(name, tensor, persistent=False)
        self._last_saved: tuple[str, weakref.ref] | None = None

    def product(self) -> Product:
        """Over the buffers as they are now, since `torch.func.functional_call` swaps them."""
        held = self._buffers
        return packed_product(
            OP, held["packed_codes"], held["packed_scales"], held["packed_columns"], self.description
        )

    def operands(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None, str]:
        """The weight as the operators take it."""
        return self.packed_codes, self.packed_scales, self.packed_columns, self.description

    def dense(self) -> torch.Tensor:
        return torch.ops.octavo.dequantize(*self.operands()).to(self.dtype)

    def _described(self) -> Description:
        return described(OP, self.description)

    def _has_values(self) -> bool:
        return self._described().layout != UNLOADED and not self.packed_codes.is_meta

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """`to`, `cuda` and `half` come here, and reveal themselves only by what they do to a tensor."""
        probe = fn(torch.empty(0, dtype=self.dtype, device=self.packed_codes.device))
        if probe.device != self.packed_codes.device:
            if self._has_values() and not probe.is_meta:
                self._hold(packed_tensors(self.product().weight.to(str(probe.device))))
            else:
                self._hold(_unloaded(self._described(), probe.device))
        self.dtype = probe.dtype
        return self

    # The state dict.

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        earlier = self._saved_earlier(destination)
        saved = earlier or self._saved()
        destination.update({prefix + name: tensor for name, tensor in saved.items()})
        self._last_saved = (prefix, weakref.ref(saved["codes"]))

    def _saved(self) -> dict[str, torch.Tensor]:
        if self._has_values():
            return saved_tensors(self.product().weight, self.dtype)
        names = ("format", "codes", *self._described().format.planes)
        return {name: torch.empty(0, dtype=torch.uint8, device="meta") for name in names}

    def _saved_earlier(self, destination: dict[str, Any]) -> dict[str, torch.Tensor]:
        """What a tied layer has put into the same state dict. Shared memory tells a writer of the tie."""
        if self._last_saved is None:
            return {}
        prefix, codes = self._last_saved
        return _under(destination, prefix) if destination.get(f"{prefix}codes") is codes() else {}

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """The saved weight may have any format, but must have this shape."""
        saved = _under(state_dict, prefix)
        unexpected_keys += [
            key for key in state_dict if key.startswith(prefix) and key[len(prefix) :] not in saved
        ]
        if not saved:
            missing_keys += [prefix + name for name in ("format", "codes", *self._described().format.planes)]
            return
        device = self.packed_codes.device
        assigns = local_metadata.get("assign_to_params_buffers")
        if device.type == "meta" or assigns:
            device = next(iter(saved.values())).device
        op = f"load_state_dict: {prefix[:-1]}"
        weight = saved_weight(op, saved, device)
        dtype = saved_dtype(op, saved)
        before = Packed(*self.operands())
        had_values = self._has_values()
        self.replace(op, weight)
        if assigns:
            self.dtype = dtype or self.dtype
        elif had_values:
            self._keep_tensors(before)

    def _keep_tensors(self, before: Packed) -> None:
        """A graph holds the earlier buffers, and must not run the old weight with the new bias.

        So they are pointed at the new memory; a weight's own never changes. If the format is another, which
        the graph has as a constant, they are emptied, and it raises.
        """
        if before.description != self.description:
            before.codes.set_()
            return
        for old, new in zip(before[:3], self.operands(), strict=False):
            if old is not None:
                old.set_(new)
        self._hold(before)
        self.product()  # which lets go of the old weight

    def replace(self, op: str, weight: QuantizedWeight) -> None:
        """Hold another weight of the same shape."""
        if weight.shape != self.shape:
            raise ValueError(f"{op}: the saved weight must be {self.shape}; got {weight.shape}")
        self._hold(packed_tensors(weight))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in SAVED_NAMES:  # `functional_call` would set it, and nothing would read it
            raise AttributeError(
                f"{OP}: {name} is only in its state dict; load that, or pass named_buffers()"
            )
        super().__setattr__(name, value)

    # Pickles and copies hold the saved tensors too, so `torch.load` may map them to another device.

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__() | {"_buffers": {}, "_last_saved": None}
        return state | {"saved": self._saved() if self._has_values() else None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved = state.pop("saved")
        super().__setstate__(state)
        if saved is None or saved["codes"].is_meta:
            self._hold(_unloaded(self._described(), torch.device("meta")))
        else:
            self._hold(packed_tensors(saved_weight(OP, saved, saved["codes"].device)))

    def extra_repr(self) -> str:
        format = self._described().format
        return f"bits={format.bits}, group_size={format.group_size}" + (
            ", rotated=True" if format.rotated else ""
        )


def _under(state_dict: dict[str, Any], prefix: str) -> dict[str, torch.Tensor]:
    return {name: state_dict[prefix + name] for name in SAVED_NAMES if prefix + name in state_dict}


def _unloaded(description: Description, device: torch.device) -> Packed:
    """Tensors of the size that the weight will have."""
    codes, scales, columns = (
        None if outline is None else torch.empty(outline[0], dtype=outline[1], device=device)
        for outline in description.packed_outlines("cuda" if device.type == "cuda" else "cpu")
    )
    return Packed(codes, scales, columns, description._replace(layout=UNLOADED).text())
