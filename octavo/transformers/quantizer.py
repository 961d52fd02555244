"""`OctavoConfig`, and the quantizer that transformers runs for it.

A model loads with its own float layers. Each weight is quantized as it arrives, or rebuilt from its saved
tensors, and transformers gets a stand-in that takes no memory. So it initialises and ties the model as it
always does, and only then are the layers replaced.
"""

import ctypes
import platform
import re
from collections.abc import Collection
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from octavo.core import checks
from octavo.core.dtypes import PRECISIONS
from octavo.quant.convert import checked_format
from octavo.quant.format import Format
from octavo.torch.choosing import Tie, checked_embeddings, checked_skip, chosen_ties, is_conv1d, ties_of
from octavo.torch.layers import PARTS
from octavo.torch.lazy import Lazy
from octavo.torch.parts import WeightParts
from octavo.torch.replacing import METHOD, quantized, replace, save_as_it_is
from octavo.torch.tensors import SAVED_NAMES, saved_weight

OP = "OctavoConfig"


@register_quantization_config(METHOD)
class OctavoConfig(QuantizationConfigMixin):
    """The `quantization_config` that has `from_pretrained` quantize each weight as it is read.

    The options are those of `octavo.torch.quantize_linears`. By default, groups are of 64, and an output
    layer that is tied to a table of embeddings is quantized with it.
    """

    def __init__(
        self,
        bits: int = 8,
        group_size: int | None = 64,
        *,
        skip: Collection[str] = (),
        precision: str = "fast",
        scale_dtype: str | torch.dtype = "float32",
        rotate: bool = False,
        embeddings: bool | str = "tied",
        quant_method: str = METHOD,
    ) -> None:
        format = checked_format(OP, bits, group_size, scale_dtype, rotate)
        self.quant_method = checks.one_of(
            OP, "quant_method", quant_method, (METHOD,)
        )  # as config.json has it
        self.bits = format.bits
        self.group_size = format.group_size
        self.skip = checked_skip(OP, skip)
        self.precision = checks.one_of(OP, "precision", precision, PRECISIONS)
        self.scale_dtype = format.scale_dtype
        self.rotate = format.rotated
        self.embeddings = checked_embeddings(OP, embeddings)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(
            self
        )  # the base class's sees only the method


class StandIn(Lazy):
    """What transformers holds as a quantized layer's float weight, until the layers are replaced."""

    _is_param = True  # which makes it an instance of `nn.Parameter`
    parts: WeightParts


def _stand_in(parts: WeightParts, name: str, model: PreTrainedModel) -> StandIn:
    shape = tuple(model.get_parameter(name).shape)
    turned = is_conv1d(model.get_submodule(name.rpartition(".")[0]))
    if (got := parts.shape[::-1] if turned else parts.shape) != shape:
        raise ValueError(f"{OP}: {name} must have shape {shape}; the checkpoint has {got}")
    dense = (lambda: parts.dense().T.contiguous()) if turned else parts.dense
    stand_in = StandIn("a quantized weight", dense, shape, parts.dtype, parts.packed_codes.device)
    stand_in.parts = parts
    return stand_in


def _return_freed_memory() -> None:
    """glibc keeps the blocks of the weights that transformers has cast and dropped, without reusing them.

    Loading SmolLM2-1.7B as float32 would leave twice the quantized model's size in such holes.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class Quantize(ConversionOps):
    """From float weights to stand-ins."""

    def __init__(self, ties: dict[str, Tie], format: Format) -> None:
        self.ties = ties
        self.format = format

    def convert(self, input_dict: dict[str, Any], model: PreTrainedModel, **_: Any) -> dict[str, Any]:
        _return_freed_memory()
        converted = dict(input_dict)
        for name in input_dict.keys() & self.ties.keys():
            weight = input_dict[name][0] if isinstance(input_dict[name], list) else input_dict[name]
            if weight.shape != model.get_parameter(name).shape:
                del self.ties[name]  # so that transformers checks it as a float: it raises, or makes it anew
                continue
            parts = quantized(f"{OP}: {name}", self.ties[name].matrix(weight), self.format)
            converted[name] = _stand_in(parts, name, model)
        return converted


class Rebuild(ConversionOps):
    """From the saved tensors of one weight to its stand-in."""

    def __init__(self, hf_quantizer: HfQuantizer) -> None:
        self.hf_quantizer = hf_quantizer  # which tells transformers to leave the tensors' dtypes alone

    def convert(
        self, input_dict: dict[str, Any], full_layer_name: str, model: PreTrainedModel, **_: Any
    ) -> dict[str, Any]:
        saved = {name.rpartition(".")[2]: tensors[0] for name, tensors in input_dict.items()}
        weight = saved_weight(f"{OP}: {full_layer_name}", saved, next(iter(saved.values())).device)
        dtype = model.get_parameter(full_layer_name).dtype
        for pattern, kept in model._get_dtype_plan(dtype).items():  # T5's `wo` overflows in float16
            dtype = kept if re.search(pattern, full_layer_name) else dtype
        parts = WeightParts.of(weight, dtype)
        return {full_layer_name: _stand_in(parts, full_layer_name, model)}


@register_quantizer(METHOD)
class OctavoQuantizer(HfQuantizer):
    quantization_config: OctavoConfig
    serialized_names = {"weight": [f"{PARTS}.{name}" for name in SAVED_NAMES]}  # noqa: RUF012 (as in the base)

    def __init__(self, quantization_config: OctavoConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self._ties: dict[str, Tie] = {}  # by the name of each weight that is to be quantized while it loads

    def validate_environment(self, device_map: Any = None, **_: Any) -> None:
        places = set(device_map.values()) if isinstance(device_map, dict) else set()
        if len(places) > 1 or "disk" in places:
            raise ValueError(f"{OP}: a model must load onto one device; got the device_map {device_map}")

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **_: Any) -> None:
        if not self.pre_quantized:  # a saved model says by its tensors which layers are quantized
            config = self.quantization_config
            ties = ties_of(model, lambda name, _: model.all_tied_weights_keys.get(name, name))
            chosen = chosen_ties(OP, model, ties, config.skip, config.embeddings)
            self._ties = {f"{name}.weight": tie for tie in chosen for name in tie.layers}

    def param_needs_quantization(self, model: PreTrainedModel, param_name: str, **_: Any) -> bool:
        return param_name in self._ties

    def get_quantize_ops(self) -> Quantize:
        config = self.quantization_config
        format = checked_format(OP, config.bits, config.group_size, config.scale_dtype, config.rotate)
        return Quantize(self._ties, format)

    def get_load_operations(self) -> dict[str, type[ConversionOps]]:
        return {"deserialize": Rebuild}

    def update_weight_conversions(self, weight_conversions: list[Any], model: PreTrainedModel) -> list[Any]:
        """Ours goes first, since the first converter that matches a name takes it."""
        ours: list[WeightConverter] = self.get_weight_conversions()
        return ours + weight_conversions

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **_: Any) -> PreTrainedModel:
        self._ties = {}
        for tie in ties_of(model):
            weights = [layer.weight for layer in tie.layers.values() if hasattr(layer, "weight")]
            if not isinstance(weights[0], StandIn):  # it stays float, or was not in the checkpoint
                continue
            if not tie.is_replaceable:
                raise ValueError(f"{OP}: {tie.name} is saved quantized, but {list(tie.layers)} cannot all be")
            replace(model, tie, weights[0].parts, self.quantization_config.precision)
        save_as_it_is(model)
        return model

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return True
