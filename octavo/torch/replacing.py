"""`quantize_linears`, which puts quantized layers in the place of a model's float ones."""

import sys
from collections.abc import Collection, Iterable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from octavo.core import checks
from octavo.core.dispatch import Call, to_host
from octavo.core.dtypes import PRECISIONS
from octavo.quant.convert import checked_format, quantize_as, quantize_calibrated
from octavo.quant.format import Format
from octavo.torch.calibrating import Inputs, checked_batches, observed
from octavo.torch.choosing import Tie, checked_embeddings, checked_skip, chosen_ties, is_conv1d, ties_of
from octavo.torch.layers import RELEASED_STATE, QuantizedEmbedding, QuantizedLinear, transposed
from octavo.torch.parts import WeightParts

Module = TypeVar("Module", bound=nn.Module)

METHOD = "octavo"  # the `quant_method` by which transformers knows these layers
WAS_PASSED_OVER = "_octavo_passed_over"  # marks a tied head while a released state dict loads

# Where a module keeps its forward hooks. A replacement shares these, so the hooks' handles still remove them.
HOOKS = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


def quantize_linears(
    module: Module,
    bits: int = 8,
    group_size: int | None = None,
    *,
    skip: Collection[str] = (),
    precision: str = "fast",
    scale_dtype: str | torch.dtype = "float32",
    rotate: bool = False,
    embeddings: bool | str = False,
    calibration: Iterable[Any] | None = None,
) -> Module:
    """Replace each `nn.Linear` and GPT-2 `Conv1D` inside `module`, in place, and return `module`.

    The format is as for `octavo.quantize`. `skip` names submodules to leave alone, with all that they hold,
    by their full name or its last parts: "lm_head", "layers.0" or "mlp.down_proj". Subclasses stay too, and
    so do layers whose weight is computed, as under weight norm.

    `embeddings` is True to replace each `nn.Embedding`, or "tied" for those that a linear layer is tied to.
    Tied layers stay tied: if one of them stays float, all do.

    `calibration` is a list of batches to call `module` with: tensors, tuples of arguments, or mappings of
    keywords. Rounding then minimises the error of each layer's outputs. An error changes nothing.
    """
    op = "quantize_linears"
    kind = type(checks.instance(op, "module", module, nn.Module))
    if kind in (nn.Linear, nn.Embedding) or is_conv1d(module):
        raise TypeError(f"{op}: a {kind.__name__} cannot replace itself; put it in an nn.Sequential")
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError(f"{op}: the layers of a traced or scripted module are fixed; quantize it first")
    format = checked_format(op, bits, group_size, scale_dtype, rotate)
    checks.one_of(op, "precision", precision, PRECISIONS)
    batches = [] if calibration is None else checked_batches(op, calibration)
    ties = chosen_ties(
        op, module, ties_of(module), checked_skip(op, skip), checked_embeddings(op, embeddings)
    )
    weights = [
        (tie, quantized(f"{op}: {tie.name}", tie.matrix(), format, inputs))
        for tie, inputs in observed(module, ties, batches)
    ]
    for tie, parts in weights:
        replace(module, tie, parts, precision)
    for tie in ties_of(module):
        _open_released_ties(module, tie)
    # With this in its config, `from_pretrained` reads what the model saves.
    if weights and _is_unquantized_transformers_model(module):
        options = {"bits": format.bits, "group_size": format.group_size, "precision": precision}
        options |= {"scale_dtype": format.scale_dtype, "rotate": format.rotated, "embeddings": embeddings}
        module.config.quantization_config = {"quant_method": METHOD, "skip": list(skip), **options}
        save_as_it_is(module)
    return module


def _is_unquantized_transformers_model(module: nn.Module) -> bool:
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return isinstance(module, kind) and getattr(module.config, "quantization_config", None) is None


def save_as_it_is(model: nn.Module) -> None:
    """transformers would redo a checkpoint's splits and joins, which packed codes cannot take."""
    model._weight_conversions = []


def quantized(op: str, matrix: torch.Tensor, format: Format, inputs: Inputs | None = None) -> WeightParts:
    """An (n, k) float weight in `format`, on its own device."""
    if matrix.is_meta:
        return WeightParts.unloaded(tuple(matrix.shape), format, matrix.dtype)
    with Call(op) as call:
        w = call.floats("the weight", matrix)
        if inputs is None or inputs.products is None or not inputs.tokens:
            weight = quantize_as(op, call.device, w, format)
        elif not inputs.products.isfinite().all():
            raise ValueError(f"{op}: its inputs during calibration must be finite; got NaN or infinity")
        else:
            hessian = to_host(op, "the inputs", inputs.products)
            weight = quantize_calibrated(op, call.device, w, hessian, format, inputs.tokens)
    return WeightParts.of(weight, matrix.dtype)


def replace(module: nn.Module, tie: Tie, parts: WeightParts, precision: str) -> None:
    """Put layers that share `parts` in the place of those of `tie`."""
    replacements = {layer: _replacement(layer, parts, precision) for layer in set(tie.layers.values())}
    for name, layer in tie.layers.items():
        parent, _, child = name.rpartition(".")
        setattr(module.get_submodule(parent), child, replacements[layer])


def _replacement(layer: nn.Module, parts: WeightParts, precision: str) -> nn.Module:
    new: nn.Module
    if type(layer) is nn.Embedding:
        new = QuantizedEmbedding(parts)
        new.padding_idx = layer.padding_idx
    else:
        new = QuantizedLinear(parts, layer.bias, precision=precision)
        new = transposed(new) if is_conv1d(layer) else new
    for name, value in vars(layer).items():
        if name in HOOKS or not hasattr(new, name):
            vars(new)[name] = value
    return new.train(layer.training)


def _open_released_ties(module: nn.Module, tie: Tie) -> None:
    """Release 0.1.0 quantized a head apart from its float table. From its state dicts, we take the table."""
    layers = [layer for layer in dict.fromkeys(tie.layers.values()) if "weight" in layer._parameters]
    heads = [layer for layer in layers if type(layer) is nn.Linear]
    if heads and len(layers) > 1:
        for head in heads:
            head.register_load_state_dict_pre_hook(keep_tied_weight)
        module.register_load_state_dict_post_hook(partial(tie_again, layers))


def keep_tied_weight(layer: nn.Linear, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    if state_dict.pop(prefix + RELEASED_STATE, None) is not None:
        state_dict[f"{prefix}weight"] = layer.weight
        vars(layer)[WAS_PASSED_OVER] = True


def tie_again(layers: list[nn.Module], *_: Any) -> None:
    """Loading with `assign=True` has given the table a new weight, which the head must have too."""
    heads = [layer for layer in layers if vars(layer).pop(WAS_PASSED_OVER, False)]
    tables = [layer for layer in layers if layer not in heads]
    for head in heads if tables else ():
        head.weight = tables[0].weight
