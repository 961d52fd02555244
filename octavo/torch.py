"""PyTorch's linear layers on Octavo's kernels. This imports PyTorch, which `octavo` alone does not."""

from collections.abc import Callable, Collection
from typing import Any, Self, TypeVar

import torch

from octavo.core import checks
from octavo.core.dispatch import tensor_call
from octavo.core.dtypes import PRECISIONS
from octavo.quant.convert import quantize
from octavo.quant.linear import linear
from octavo.quant.stored import home_of
from octavo.quant.weight import CODE_OF_BITS, GROUP_SIZES, QuantizedWeight

__all__ = ["QuantizedLinear", "quantize_linears"]

Module = TypeVar("Module", bound=torch.nn.Module)


class QuantizedLinear(torch.nn.Module):
    """`x @ qweight.T + bias` for inference. Activations are read where they are, on PyTorch's stream.

    It follows `to`, and its state dict holds the codes and scales. A change of dtype affects only the bias.
    """

    def __init__(
        self, qweight: QuantizedWeight, bias: torch.Tensor | None = None, *, precision: str = "fast"
    ) -> None:
        super().__init__()
        op = "QuantizedLinear"
        self.qweight = checks.instance(op, "qweight", qweight, QuantizedWeight)
        self.out_features, self.in_features = qweight.shape
        self.precision = checks.one_of(op, "precision", precision, PRECISIONS)
        if bias is not None and checks.instance(op, "bias", bias, torch.Tensor).shape != qweight.shape[:1]:
            raise ValueError(f"{op}: bias must have shape {qweight.shape[:1]}; got {tuple(bias.shape)}")
        self.register_buffer("bias", None if bias is None else bias.detach())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """(..., in_features) to a new (..., out_features), in the dtype of x and on its device."""
        if checks.instance("QuantizedLinear", "x", x, torch.Tensor).requires_grad:
            if torch.is_grad_enabled():
                raise ValueError(
                    "QuantizedLinear: x needs a gradient, but Octavo only infers; use torch.no_grad()"
                )
            x = x.detach()
        return linear(x, self.qweight, self.bias, precision=self.precision)

    def get_extra_state(self) -> dict[str, Any]:
        """The weight for a state dict: (n, k) int8 codes, (n, groups) scales, bits and group size."""
        qw = self.qweight
        with tensor_call("state_dict", home_of(qw)) as call:
            codes = call.result(qw.codes())
            scales = call.result(qw.scales())
        return {"codes": codes, "scales": scales, "bits": qw.bits, "group_size": qw.group_size}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        """Replace the weight with a saved one of the same shape, on this module's device."""
        qw = QuantizedWeight.from_codes(**state)
        if qw.shape != self.qweight.shape:
            raise ValueError(
                f"QuantizedLinear: the saved weight must be {self.qweight.shape}; got {qw.shape}"
            )
        self.qweight = qw.to(self.qweight.device)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], *args: Any, **kwargs: Any) -> Self:
        """`to`, `cuda` and `cpu` all come here, and reveal their device only by what they do to a tensor."""
        self.qweight = self.qweight.to(str(fn(torch.empty(0, device=self.qweight.device)).device))
        return super()._apply(fn, *args, **kwargs)

    def extra_repr(self) -> str:
        """What `print(module)` shows: the shape and the format."""
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, bits={self.qweight.bits}, group_size={self.qweight.group_size}"
        )


def quantize_linears(
    module: Module,
    bits: int = 8,
    group_size: int | None = None,
    *,
    skip: Collection[str] = (),
    precision: str = "fast",
) -> Module:
    """Replace each `nn.Linear` inside `module` with a QuantizedLinear, in place, and return `module`.

    `skip` names submodules to leave alone, with all that they hold, by their full name or its last parts:
    "lm_head", "layers.0" or "mlp.down_proj". Subclasses of `nn.Linear` stay too. An error changes nothing.
    """
    op = "quantize_linears"
    if type(checks.instance(op, "module", module, torch.nn.Module)) is torch.nn.Linear:
        raise TypeError(f"{op}: a Linear cannot replace itself; put it in an nn.Sequential")
    checks.one_of(op, "bits", bits, CODE_OF_BITS)
    checks.one_of(op, "group_size", group_size, GROUP_SIZES)
    checks.one_of(op, "precision", precision, PRECISIONS)
    if isinstance(skip, str) or not isinstance(skip, Collection):
        raise TypeError(f"{op}: skip must be a list of names; got {skip!r}")
    modules = dict(module.named_modules(remove_duplicate=False))
    # An encoder layer's fused path reads its children's float weights itself.
    kept = {
        child
        for layer in modules.values()
        if isinstance(layer, torch.nn.TransformerEncoderLayer)
        for child in layer.children()
    }
    for entry in skip:
        named = {layer for name, layer in modules.items() if f".{entry}." in f".{name}."}
        if not named:
            raise ValueError(f"{op}: skip must name submodules; got {entry!r}")
        kept |= named
    chosen = {
        name: layer for name, layer in modules.items() if type(layer) is torch.nn.Linear and layer not in kept
    }
    swaps = {}
    for name, layer in chosen.items():
        if layer not in swaps:
            try:
                qweight = quantize(layer.weight.detach(), bits, group_size)
            except ValueError as error:
                raise ValueError(f"{op}: {name}: {error}") from None
            swaps[layer] = QuantizedLinear(qweight, layer.bias, precision=precision).train(layer.training)
    for name, layer in chosen.items():
        parent, _, child = name.rpartition(".")
        setattr(modules[parent], child, swaps[layer])
    return module
