"""The layers of a GPTQ, AWQ, compressed-tensors or MLX folder, by what its config says of them."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple, TypeAlias

from octavo.checkpoints.packed.makers import (
    GPTQ_BITS,
    GPTQ_FORMATS,
    MLX_MODES,
    Awq,
    CompressedTensors,
    Gptq,
    Mlx,
)
from octavo.checkpoints.packed.packing import Packing
from octavo.checkpoints.slabs import Slab
from octavo.checkpoints.sources import Foreign
from octavo.checkpoints.tokenizer_settings import Json
from octavo.core import checks
from octavo.core.arithmetic import ceil_div
from octavo.models.settings import Settings
from octavo.quant.parts import Parts


class Layer:
    """The tensors whose names begin with `name`, which a maker's reader takes out of `slabs`."""

    def __init__(self, op: str, name: str, slabs: dict[str, Slab], first: Slab) -> None:
        self._name = name
        self._slabs = slabs
        self.path = first.file.path
        self.stored_name = first.name.rpartition(".")[0]
        self.op = f"{op}: {self.path}: {self.stored_name}"

    def optional(self, ending: str) -> Slab | None:
        return self._slabs.pop(f"{self._name}.{ending}", None)

    def needed(self, ending: str) -> Slab:
        if (slab := self.optional(ending)) is None:
            raise ValueError(f"{self.op} lacks the tensor {ending}")
        return slab


Reader: TypeAlias = Callable[[Layer], Packing]


def _refuse_any(c: Settings, *keys: str) -> None:
    for key in keys:
        if c.get(key):
            c.refuse(f"{key} = {c.get(key)!r:.200} is not supported")


def _gptq(c: Settings) -> Reader:
    _refuse_any(c, "is_marlin_format", "rotation", "adapter")
    key = c.spelling("checkpoint_format", "format")
    layout = checks.one_of(c.op, key, c.get(key, "gptq"), GPTQ_FORMATS)
    usual_bits = checks.one_of(c.op, "bits", c.get("bits"), GPTQ_BITS)
    borrows = "gptqmodel" in str(c.mapping("meta").get("quantizer")).lower()
    reorders = bool(c.get("desc_act")) and not c.get("static_groups")

    def read(layer: Layer) -> Packing:
        qweight, qzeros, scales = map(layer.needed, ("qweight", "qzeros", "scales"))
        g_idx = layer.optional("g_idx")
        bits = usual_bits
        group_size = c.get("group_size", -1)
        if c.get("dynamic"):  # layers differ, and their shapes say how
            with suppress(IndexError, ZeroDivisionError):  # from shapes that are refused just below
                bits = qzeros.shape[1] * 32 // scales.shape[1]
                group_size = ceil_div(qweight.shape[0] * 32 // bits, scales.shape[0])
        options = {"bits": bits, "group_size": group_size, "checkpoint_format": layout}
        packing = Gptq(layer.op, qweight, qzeros, scales, g_idx, borrows=borrows, **options)
        # An expert that calibration never reached is in order, but must stack with those that are not.
        packing.always_ordered = reorders and ".experts." in layer.stored_name
        return packing

    return read


def _awq(c: Settings) -> Reader:
    _refuse_any(c, "rotation", "adapter")
    key = c.spelling("version", "checkpoint_format", "format")
    checks.one_of(c.op, key, str(c.get(key, "gemm")).lower(), ("gemm",))
    checks.one_of(c.op, "bits", c.get(c.spelling("w_bit", "bits"), 4), (4,))
    group_size = c.get(c.spelling("q_group_size", "group_size"), 128)

    def read(layer: Layer) -> Packing:
        return Awq(layer.op, *map(layer.needed, ("qweight", "qzeros", "scales")), group_size=group_size)

    return read


class _Scheme(NamedTuple):
    bits: int
    group_size: int | None
    symmetric: bool


def _scheme(c: Settings, name: str) -> _Scheme:
    group = Settings(f"{c.op}: {name}", c.mapping(name), {})
    _refuse_any(group, "input_activations", "output_activations")
    checks.one_of(group.op, "format", group.get("format", "pack-quantized"), ("pack-quantized",))
    weights = Settings(group.op, group.mapping("weights"), {})
    checks.one_of(group.op, "type", weights.get("type", "int"), ("int",))
    usual = "group" if weights.get("group_size", -1) != -1 else "channel"
    is_grouped = weights.choice("strategy", {"group": True, "channel": False, "tensor": False}, usual)
    group_size = weights.size("group_size") if is_grouped else None
    return _Scheme(weights.size("num_bits", 8, most=8), group_size, weights.flag("symmetric", True))


def _compressed_tensors(c: Settings) -> Reader:
    _refuse_any(c, "transform_config", "kv_cache_scheme")
    checks.one_of(c.op, "format", c.get("format"), ("pack-quantized", "mixed-precision"))
    checks.one_of(c.op, "sparsity_config", c.mapping("sparsity_config").get("format", "dense"), ("dense",))
    groups = c.mapping("config_groups")
    schemes = [_scheme(Settings(c.op, groups, {}), name) for name in groups]
    if not schemes:
        c.refuse("config_groups is missing")

    def read(layer: Layer) -> Packing:
        """A layer's scheme is the one that its shapes fit."""
        packed, scale, sizes = map(layer.needed, ("weight_packed", "weight_scale", "weight_shape"))
        zero_point, g_idx = map(layer.optional, ("weight_zero_point", "weight_g_idx"))
        if sizes.shape != (2,):
            raise ValueError(f"{layer.op}: weight_shape must have shape (2,); got {sizes.shape}")
        n, k = (checks.integer(layer.op, "weight_shape", size) for size in sizes[:].tolist())
        errors = []
        for bits, group_size, symmetric in schemes:
            try:
                if not symmetric and zero_point is None:
                    raise ValueError(f"{layer.op} lacks the tensor weight_zero_point")
                arrays = (packed, scale, zero_point, g_idx)
                return CompressedTensors(layer.op, *arrays, shape=(n, k), bits=bits, group_size=group_size)
            except ValueError as error:
                errors.append(error)
        raise errors[0]

    return read


def _mlx(c: Settings) -> Reader:
    checks.one_of(c.op, "mode", c.get("mode", "affine"), MLX_MODES)

    def read(layer: Layer) -> Packing:
        own = c.get(layer.stored_name)
        d = Settings(layer.op, own, {"bits": 4, "group_size": 64}) if isinstance(own, dict) else c
        arrays = (layer.needed("weight"), layer.needed("scales"), layer.optional("biases"))
        options = {
            "bits": d.size("bits"),
            "group_size": d.size("group_size"),
            "mode": d.get("mode", "affine"),
        }
        return Mlx(layer.op, *arrays, **options)

    return read


class _Method(NamedTuple):
    name: str
    mark: str  # a layer is quantized if it has this tensor
    reader: Callable[[Settings], Reader]


METHODS = {
    "gptq": _Method("GPTQ", "qweight", _gptq),
    "awq": _Method("AWQ", "qweight", _awq),
    "compressed-tensors": _Method("compressed-tensors", "weight_packed", _compressed_tensors),
    "mlx": _Method("MLX", "scales", _mlx),
}


class _Packed(Foreign):
    def __init__(self, layer: Layer, method: str, packing: Packing) -> None:
        super().__init__(layer.path, layer.stored_name, packing.shape)
        self.kind = f"{method} int{packing.bits}"
        self._packing = packing

    def parts(self, rows: range) -> Iterator[Parts]:
        return self._packing.parts(rows)


class Quantization:
    """A folder's settings for it, which are refused at once if they cannot be honoured."""

    def __init__(self, op: str, settings: Json) -> None:
        c = Settings(op, settings, {})
        self._method = c.choice("quant_method", METHODS)
        self._read = self._method.reader(c)

    def take_layers(self, op: str, slabs: dict[str, Slab]) -> dict[str, Foreign]:
        """Remove the tensors of each quantized layer from `slabs`, and give its weight instead."""
        weights: dict[str, Foreign] = {}
        for name, slab in list(slabs.items()):
            prefix, _, ending = name.rpartition(".")
            if ending == self._method.mark:
                layer = Layer(op, prefix, slabs, slab)
                weights[f"{prefix}.weight"] = _Packed(layer, self._method.name, self._read(layer))
        return weights
