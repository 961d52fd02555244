"""`QuantizedLinear` and `QuantizedEmbedding`."""

from typing import Any, NoReturn

import torch

from octavo.core import checks
from octavo.core.dispatch import tensor_call
from octavo.core.dtypes import PRECISIONS
from octavo.quant.convert import quantize
from octavo.quant.files import fits_version_1
from octavo.quant.stored import home_of
from octavo.quant.weight import QuantizedWeight
from octavo.torch.lazy import Lazy
from octavo.torch.modes import is_watched, refuse_gradients, runs_directly
from octavo.torch.parts import WeightParts
from octavo.torch.tensors import described, saved_tensors

PARTS = "weight_parts"  # transformers finds tied tensors by names that start as the float weight's does
RELEASED_STATE = "_extra_state"  # under which release 0.1.0 kept a weight in a state dict


class WeightView(Lazy):
    """A layer's `weight`, for a parent that reads it. `F.linear` with it runs the kernel."""

    _is_param = True  # which makes it an instance of `nn.Parameter`
    parts: WeightParts
    precision: str

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.nn.functional.linear:
            given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
            weight = given["weight"]
            if type(weight) is cls:
                return _product(given["input"], weight.parts, given.get("bias"), weight.precision)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)


def _product(x: Any, parts: WeightParts, bias: torch.Tensor | None, precision: str) -> torch.Tensor:
    if runs_directly(x):
        return parts.product().run(x, bias, precision)
    if not isinstance(x, torch.fx.Proxy):
        checks.instance("QuantizedLinear", "x", x, torch.Tensor)
    refuse_gradients("QuantizedLinear", x=x)
    return torch.ops.octavo.linear(x, *parts.operands(), None if bias is None else bias.detach(), precision)


def _frozen(bias: torch.Tensor) -> torch.nn.Parameter:
    return torch.nn.Parameter(bias.detach(), requires_grad=False)


class _QuantizedLayer(torch.nn.Module):
    """What a layer has in place of a float weight."""

    precision = "fast"
    _transposed = False  # whether `weight` is (in_features, out_features), as a Conv1D's is

    def __init__(self, qweight: QuantizedWeight | WeightParts, dtype: torch.dtype) -> None:
        super().__init__()
        if not isinstance(qweight, WeightParts):
            qweight = WeightParts.of(
                checks.instance(type(self).__name__, "qweight", qweight, QuantizedWeight), dtype
            )
        self.weight_parts = qweight

    @property
    def qweight(self) -> QuantizedWeight:
        """The weight, which shares its memory with the layer's buffers."""
        return self.weight_parts.product().weight

    @property
    def weight(self) -> torch.Tensor:
        """A read-only tensor that takes no memory, and is dequantized for each operation on its elements."""
        parts = self.weight_parts
        if is_watched():
            weight = parts.dense()  # a compiler drops this if only its dtype or shape is used
        else:
            device = parts.packed_codes.device
            weight = WeightView("a quantized weight", parts.dense, parts.shape, parts.dtype, device)
            weight.parts = parts
            weight.precision = self.precision
        return weight.t() if self._transposed else weight

    def __prepare_scriptable__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} cannot be scripted; use torch.export or torch.jit.trace")

    def __setattr__(self, name: str, value: Any) -> None:
        op = type(self).__name__
        if name == "qweight":
            self.weight_parts.replace(op, checks.instance(op, name, value, QuantizedWeight))
        elif name != "weight":
            super().__setattr__(name, value)
        elif type(value) is WeightView and value.shape == self.weight.shape and not self._transposed:
            self.weight_parts = value.parts  # which ties the two layers
        else:
            raise TypeError(f"{op}: weight can only be tied to another quantized layer's, of the same shape")


class QuantizedLinear(_QuantizedLayer):
    """`x @ qweight.T + bias` for inference. Activations are read where they are, on PyTorch's stream.

    It follows `to`, and its state dict is plain tensors. A change of dtype leaves the codes alone.
    """

    def __init__(
        self, qweight: QuantizedWeight, bias: torch.Tensor | None = None, *, precision: str = "fast"
    ) -> None:
        op = "QuantizedLinear"
        dtype = torch.float32 if bias is None else checks.instance(op, "bias", bias, torch.Tensor).dtype
        super().__init__(qweight, dtype)
        self.out_features, self.in_features = self.weight_parts.shape
        self.precision = checks.one_of(op, "precision", precision, PRECISIONS)
        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(f"{op}: bias must have shape {(self.out_features,)}; got {tuple(bias.shape)}")
        self.register_parameter("bias", None if bias is None else _frozen(bias))

    def __setattr__(self, name: str, value: Any) -> None:
        is_plain_bias = name == "bias" and type(value) is torch.Tensor and name in self._parameters
        super().__setattr__(name, _frozen(value) if is_plain_bias else value)

    def forward(self, x: torch.Tensor | None = None, *, input: torch.Tensor | None = None) -> torch.Tensor:
        """(..., in_features) to a new (..., out_features), in the dtype of x and on its device.

        `input` is `nn.Linear`'s name for x.
        """
        if x is None:
            x = input
        elif input is not None and not isinstance(input, torch.fx.Proxy):  # fx fills in every argument
            raise TypeError("QuantizedLinear: give x or input, not both")
        # A module's `__getattr__` would take as long as a tenth of a small product.
        bias = self._parameters["bias"] if "bias" in self._parameters else self.bias  # noqa: SIM401
        return _product(x, self._modules[PARTS], bias, self.precision)

    def extra_repr(self) -> str:
        """What `print(module)` shows."""
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, precision={self.precision!r}"
        )

    # Release 0.1.0 saved the weight as extra state, and pickled it as an attribute. Both still load.

    def get_extra_state(self) -> dict[str, Any]:
        """(n, k) int8 codes, (n, groups) scales, bits and group size, for a weight that means just those."""
        qw = self.qweight
        if not fits_version_1(qw):
            raise ValueError(f"get_extra_state: it cannot hold {qw.format}; use state_dict")
        with tensor_call("get_extra_state", home_of(qw)) as call:
            codes = call.result(qw.codes())
            scales = call.result(qw.scales())
        return {"codes": codes, "scales": scales, "bits": qw.bits, "group_size": qw.group_size}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        """Replace the weight with one of the same shape from `get_extra_state`, on this module's device."""
        parts = self.weight_parts
        parts.replace(
            "QuantizedLinear", QuantizedWeight.from_codes(**state).to(str(parts.packed_codes.device))
        )

    def _extends_extra_state(self) -> bool:
        return type(self).get_extra_state is not QuantizedLinear.get_extra_state

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """As a module's own, without the extra state unless a subclass has added to that."""
        if self._extends_extra_state():
            destination[prefix + RELEASED_STATE] = self.get_extra_state()
        buffers = {
            name: b for name, b in self._buffers.items() if name not in self._non_persistent_buffers_set
        }
        for name, tensor in (self._parameters | buffers).items():
            if tensor is not None:
                destination[prefix + name] = tensor if keep_vars else tensor.detach()

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list[str],
        *rest: Any,
    ) -> None:
        weight = None
        released = state_dict.pop(prefix + RELEASED_STATE, None)
        if released is not None and self._extends_extra_state():
            self.set_extra_state(released)
            weight = self.qweight
        elif released is not None:
            weight = QuantizedWeight.from_codes(**released)
        elif self._transposed and prefix + "weight" in state_dict:  # that release left a Conv1D as floats
            format = described("QuantizedLinear", self.weight_parts.description).format
            floats = state_dict.pop(prefix + "weight").detach().T
            weight = quantize(
                floats, format.bits, format.group_size, scale_dtype=format.scale_dtype, rotate=format.rotated
            )
        if weight is not None:
            for name, tensor in saved_tensors(weight).items():
                state_dict[f"{prefix}{PARTS}.{name}"] = tensor
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, *rest)
        missing[:] = [key for key in missing if key != prefix + RELEASED_STATE]

    def __setstate__(self, state: dict[str, Any]) -> None:
        qweight = state.pop("qweight", None)
        super().__setstate__(state)
        if qweight is not None:
            self.weight_parts = WeightParts.of(
                qweight, torch.float32 if self.bias is None else self.bias.dtype
            )


class QuantizedEmbedding(_QuantizedLayer):
    """The rows of `qweight` that ids name, in `dtype`, which follows `to`. Only those rows are decoded."""

    def __init__(self, qweight: QuantizedWeight, *, dtype: torch.dtype = torch.float32) -> None:
        if not checks.instance("QuantizedEmbedding", "dtype", dtype, torch.dtype).is_floating_point:
            raise TypeError(f"QuantizedEmbedding: dtype must be a float's; got {dtype}")
        super().__init__(qweight, dtype)
        self.num_embeddings, self.embedding_dim = self.weight_parts.shape
        self.padding_idx = None

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """(...) integers to a new (..., embedding_dim)."""
        parts = self.weight_parts
        return torch.ops.octavo.embedding(input, *parts.operands()).to(parts.dtype)

    def extra_repr(self) -> str:
        """What `print(module)` shows."""
        return f"{self.num_embeddings}, {self.embedding_dim}"


def transposed(layer: QuantizedLinear) -> QuantizedLinear:
    """`layer`, whose `weight` is from now on (in_features, out_features), as a Conv1D's is."""
    layer._transposed = True
    return layer
