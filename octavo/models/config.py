"""A config.json as an `Architecture`. A value that would change the result is honoured or refused."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from octavo.attention.args import MAX_HEAD_DIM
from octavo.attention.rotary import Rotary
from octavo.core import checks

CLASSES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
}
# What transformers assumes where the families differ and a key is absent.
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096},
    "qwen3": {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "head_dim": 128,
    },
    "gpt2": {},
}
# Keys of features that are not built, with the values that turn them off.
OFF: dict[str, tuple[Any, ...]] = {
    "quantization_config": (),
    "auto_map": ({},),
    "pruned_heads": ({},),
    "add_cross_attention": (False,),
    "is_encoder_decoder": (False,),
    "rope_interleaved": (False,),
    "use_mrope": (False,),
    "is_causal": (True,),
    "partial_rotary_factor": (1,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "dual_chunk_attention_config": (),
}
GATED = {"silu": "swiglu", "swish": "swiglu", "gelu": "geglu"}
UNGATED = {
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu": "gelu",
    "relu": "relu",
    "silu": "silu",
}
LAYER_TYPES = ("full_attention", "sliding_attention")


@dataclass(frozen=True)
class Architecture:
    family: str
    vocab: int
    width: int
    inner: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    head_dim: int
    context: int
    eps: float
    activation: str
    tied: bool
    biased: tuple[str, ...]  # which of qkv, out, up and down
    windows: tuple[int | None, ...]
    scales: tuple[float, ...]
    theta: float | None = None  # None: learned positions
    scaling: dict[str, Any] | None = None

    def rotary(self) -> Rotary | None:
        return None if self.theta is None else Rotary(self.head_dim, self.theta, scaling=self.scaling)


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(path, path.read_bytes())


def parse_json(path: Path, content: bytes) -> dict[str, Any]:
    def unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        merged = dict(pairs)
        for key, value in pairs:
            if merged[key] is not value and merged[key] != value:
                raise ValueError(f"{key} is given twice, as {value!r} and {merged[key]!r}")
        return merged

    def number(text: str) -> float:  # JSON has one kind of number, so 2.0 is the integer 2
        return int(value) if (value := float(text)).is_integer() else value

    try:
        value = json.loads(content, object_pairs_hook=unambiguous, parse_float=number)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object; got {type(value).__name__}")
    return value


class _Config:
    def __init__(self, op: str, values: dict[str, Any]) -> None:
        self.op = op
        self.family = checks.one_of(self.op, "model_type", values.get("model_type"), CLASSES)
        self.values = DEFAULTS[self.family] | values

    def get(self, key: str, default: Any = None) -> Any:
        return default if (value := self.values.get(key)) is None else value

    def size(self, key: str, default: int | None = None, most: int = 2**30, least: int = 1) -> int:
        if (value := self.get(key, default)) is None:
            raise ValueError(f"{self.op}: {key} is missing")
        return checks.integer(self.op, key, value, least, most)

    def flag(self, key: str, default: bool) -> bool:
        return checks.flag(self.op, key, self.get(key, default))

    def mapping(self, key: str) -> dict[str, Any]:
        return dict(checks.instance(self.op, key, self.get(key, {}), dict))


def read_architecture(path: Path) -> Architecture:
    return architecture_of(str(path), read_json(path))


def architecture_of(op: str, config: dict[str, Any]) -> Architecture:
    """The architecture that the contents of a config.json describe. Errors start with `op`."""
    c = _Config(op, config)
    for name in checks.instance(c.op, "architectures", c.get("architectures", []), list):
        checks.one_of(c.op, "architectures", name, (CLASSES[c.family],))
    for key, off in OFF.items():
        if c.get(key) is not None and c.get(key) not in off:
            raise ValueError(f"{c.op}: {key} = {c.get(key)!r} is not supported")
    architecture = _gpt2(c) if c.family == "gpt2" else _llama(c)
    try:
        architecture.rotary()
    except (TypeError, ValueError) as error:
        raise type(error)(f"{c.op}: {error}") from None
    return architecture


def _gpt2(c: _Config) -> Architecture:
    width, n_heads, n_layers = c.size("n_embd"), c.size("n_head"), c.size("n_layer", most=4096)
    if width % n_heads:
        raise ValueError(f"{c.op}: n_embd must be a multiple of n_head; got {width} and {n_heads}")
    head_dim = checks.integer(c.op, "n_embd / n_head", width // n_heads, 1, MAX_HEAD_DIM)
    scale = head_dim**-0.5 if c.flag("scale_attn_weights", True) else 1.0
    by_layer = c.flag("scale_attn_by_inverse_layer_idx", False)
    return Architecture(
        family=c.family,
        vocab=c.size("vocab_size"),
        width=width,
        inner=c.size("n_inner", 4 * width),
        n_layers=n_layers,
        n_heads=n_heads,
        n_kv_heads=n_heads,
        head_dim=head_dim,
        context=c.size("n_positions", 1024),
        eps=checks.real(c.op, "layer_norm_epsilon", c.get("layer_norm_epsilon", 1e-5), 0),
        activation=UNGATED[
            checks.one_of(c.op, "activation_function", c.get("activation_function", "gelu_new"), UNGATED)
        ],
        tied=c.flag("tie_word_embeddings", True),
        biased=("qkv", "out", "up", "down"),
        windows=(None,) * n_layers,
        scales=tuple(scale / (layer + 1 if by_layer else 1) for layer in range(n_layers)),
    )


def _llama(c: _Config) -> Architecture:
    width, n_heads, n_layers = (
        c.size("hidden_size"),
        c.size("num_attention_heads"),
        c.size("num_hidden_layers", most=4096),
    )
    n_kv_heads, head_dim = (
        c.size("num_key_value_heads", n_heads),
        c.size("head_dim", width // n_heads, MAX_HEAD_DIM),
    )
    if n_heads % n_kv_heads:
        raise ValueError(
            f"{c.op}: num_attention_heads must be a multiple of num_key_value_heads; "
            f"got {n_heads} and {n_kv_heads}"
        )
    biased = ("qkv", "out") if c.flag("attention_bias", False) else ("qkv",) if c.family == "qwen2" else ()
    theta, scaling, context = _rope(c)
    return Architecture(
        family=c.family,
        vocab=c.size("vocab_size"),
        width=width,
        inner=c.size("intermediate_size"),
        n_layers=n_layers,
        n_heads=n_heads,
        n_kv_heads=n_kv_heads,
        head_dim=head_dim,
        context=context,
        eps=checks.real(c.op, "rms_norm_eps", c.get("rms_norm_eps", 1e-6), 0),
        activation=GATED[checks.one_of(c.op, "hidden_act", c.get("hidden_act", "silu"), GATED)],
        tied=c.flag("tie_word_embeddings", False),
        biased=biased + (("up", "down") if c.flag("mlp_bias", False) else ()),
        windows=_windows(c, n_layers),
        scales=(head_dim**-0.5,) * n_layers,
        theta=theta,
        scaling=scaling,
    )


def _rope(c: _Config) -> tuple[float, dict[str, Any] | None, int]:
    """Older configs have rope_theta and rope_scaling; newer ones have both inside rope_parameters."""
    scaling: dict[str, Any] = {}
    for source in (
        {"rope_theta": c.get("rope_theta")},
        c.mapping("rope_scaling"),
        c.mapping("rope_parameters"),
    ):
        for spelled, value in source.items():
            key = "rope_type" if spelled == "type" else spelled
            if value is not None and scaling.setdefault(key, value) is not value and scaling[key] != value:
                raise ValueError(f"{c.op}: {key} is given twice, as {scaling[key]!r} and {value!r}")
    theta = checks.positive(c.op, "rope_theta", scaling.pop("rope_theta", 10000.0))
    if scaling.get("partial_rotary_factor") == 1:
        del scaling["partial_rotary_factor"]
    context = c.size("max_position_embeddings")
    if scaling.get("rope_type") in ("yarn", "llama3"):
        scaling.setdefault(
            "original_max_position_embeddings", c.get("original_max_position_embeddings", context)
        )
    if scaling.get("rope_type") in ("yarn", "linear") and "factor" in scaling:
        trained = checks.positive(
            c.op, "the original context", scaling.get("original_max_position_embeddings", context)
        )
        context = max(context, int(min(trained * checks.positive(c.op, "factor", scaling["factor"]), 2**30)))
    return theta, scaling or None, context


def _windows(c: _Config, n_layers: int) -> tuple[int | None, ...]:
    qwen = c.family.startswith("qwen")
    slides = c.get("sliding_window") is not None and (not qwen or c.flag("use_sliding_window", False))
    if slides and c.family == "llama":
        raise ValueError(f"{c.op}: sliding_window = {c.get('sliding_window')!r} is not supported for llama")
    first = n_layers if not slides else c.size("max_window_layers", 28, least=0) if qwen else 0
    implied = [LAYER_TYPES[layer >= first] for layer in range(n_layers)]
    kinds = checks.instance(c.op, "layer_types", c.get("layer_types", implied), list)
    if len(kinds) != n_layers or (kinds != implied and not (qwen and slides)):
        raise ValueError(f"{c.op}: layer_types = {kinds!r} does not match the layers and sliding_window")
    sliding = [checks.one_of(c.op, "layer_types", kind, LAYER_TYPES) == "sliding_attention" for kind in kinds]
    return tuple(c.size("sliding_window") if slid else None for slid in sliding)
