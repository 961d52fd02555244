"""A GGUF file's metadata as the config.json of the same model."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from octavo.checkpoints.tokenizer_settings import Json
from octavo.core import checks
from octavo.models.decoder import MAX_LAYERS
from octavo.models.settings import Settings

ORIGINAL = "original_max_position_embeddings"
# Tensors that belong to the config: what each frequency of the rotary is divided by.
DIVISORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")


class Header(NamedTuple):
    keys: Settings  # without the architecture's name before each
    tensors: Collection[str]
    divisors: dict[str, list[float]]


def _head_dim(keys: Settings) -> int:
    return keys.size(
        "attention.key_length", keys.size("embedding_length") // keys.size("attention.head_count")
    )


def _decoder(header: Header, model_type: str) -> Json:
    """What Llama and its descendants share."""
    keys = header.keys
    n_heads = keys.size("attention.head_count")
    head_dim = _head_dim(keys)
    for key in ("attention.value_length", *["rope.dimension_count"] * (model_type != "phi3")):
        if keys.size(key, head_dim) != head_dim:
            keys.refuse(f"{key} = {keys.get(key)} is not supported, with heads of {head_dim}")
    config = {
        "model_type": model_type,
        "hidden_size": keys.size("embedding_length"),
        "intermediate_size": keys.size(keys.spelling("feed_forward_length", "expert_feed_forward_length")),
        "num_hidden_layers": keys.size("block_count", most=MAX_LAYERS),
        "num_attention_heads": n_heads,
        "num_key_value_heads": keys.size("attention.head_count_kv", n_heads),
        "head_dim": head_dim,
        "max_position_embeddings": keys.size("context_length"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "attention_bias": "blk.0.attn_output.bias" in header.tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in header.tensors,
        "rope_theta": keys.positive("rope.freq_base", 10000.0),
        "rope_scaling": _rope_scaling(header),
        "sliding_window": None,
    }
    trained = keys.size("rope.scaling.original_context_length", 0, least=0)
    return config | {ORIGINAL: trained or config["max_position_embeddings"]}


def _rope_scaling(header: Header) -> Json | None:
    keys = header.keys
    kinds = ("none", "linear", "yarn", "longrope")
    kind = checks.one_of(keys.op, "rope.scaling.type", keys.get("rope.scaling.type", "linear"), kinds)
    factor = keys.number(keys.spelling("rope.scaling.factor", "rope.scale_linear"), 1.0) or 1.0
    gain = keys.positive("rope.scaling.attn_factor", 1.0)
    is_stretched = kind in ("linear", "yarn") and factor != 1
    if header.divisors:
        if is_stretched:
            keys.refuse(f"rope.scaling.type = {kind} is not supported beside {', '.join(header.divisors)}")
        always, short, long = map(header.divisors.get, DIVISORS)
        factors = {"short_factor": always or short, "long_factor": always or long}
        return {"rope_type": "longrope", **factors, "attention_factor": gain}
    if kind == "longrope":
        keys.refuse(f"rope.scaling.type is longrope, but the file lacks {DIVISORS[1]}")
    for key, off in {"rope.scaling.attn_factor": 1, "rope.scaling.yarn_log_multiplier": 0}.items():
        if keys.get(key, off) != off:
            keys.refuse(f"{key} = {keys.get(key)!r} is not supported")
    if not is_stretched:
        return None
    # llama.cpp ignores yarn_attn_factor, which may come from a key that transformers ignores too.
    options = {name: keys.get(f"rope.scaling.yarn_{name}") for name in ("beta_fast", "beta_slow", "truncate")}
    options[ORIGINAL] = keys.size("rope.scaling.original_context_length", 0, least=0) or None
    return {"rope_type": kind, "factor": factor} | {k: v for k, v in options.items() if v is not None}


def _window(keys: Settings, default: int = 0) -> int | None:
    return keys.size("attention.sliding_window", default, least=0) or None


def _llama(header: Header) -> Json:
    """Mistral and Mixtral are stored under this name too."""
    keys = header.keys
    if not (experts := keys.size("expert_count", 0, least=0)):
        return _decoder(header, "llama")
    routing = {"num_local_experts": experts, "num_experts_per_tok": keys.size("expert_used_count")}
    return _decoder(header, "mixtral") | routing


def _smollm3(header: Header) -> Json:
    return _decoder(header, "smollm3") | {"no_rope_layers": header.keys.get("attention.rope_pattern")}


def _qwen3_moe(header: Header) -> Json:
    keys = header.keys
    return _decoder(header, "qwen3_moe") | {
        "num_experts": keys.size("expert_count"),
        "num_experts_per_tok": keys.size("expert_used_count"),
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
        "norm_topk_prob": keys.flag("expert_weights_norm", True),
    }


def _phi3(header: Header) -> Json:
    keys = header.keys
    head_dim = _head_dim(keys)
    rotated = keys.size("rope.dimension_count", head_dim, most=head_dim)
    share = min((rotated + 0.5) / head_dim, 1.0)  # which is rounded down again
    return _decoder(header, "phi3") | {"sliding_window": _window(keys), "partial_rotary_factor": share}


def _gemma(header: Header, model_type: str, window: int | None, period: int, layers_of_27b: int) -> Json:
    """Every layer slides but the last of each period. No key says how the 27B scales its scores."""
    keys = header.keys
    config = _decoder(header, model_type)
    n_layers = config["num_hidden_layers"]
    slides = keys.get("attention.sliding_window_pattern")
    if not isinstance(slides, list):
        period = keys.size("attention.sliding_window_pattern", period)
        slides = [(index + 1) % period != 0 for index in range(n_layers)]
    even_share = config["hidden_size"] // config["num_attention_heads"]
    return config | {
        "norms_include_one": True,
        "query_pre_attn_scalar": even_share if n_layers == layers_of_27b else config["head_dim"],
        "sliding_window": window,
        "layer_types": ["sliding_attention" if slid and window else "full_attention" for slid in slides],
    }


def _gemma2(header: Header) -> Json:
    keys = header.keys
    return _gemma(header, "gemma2", _window(keys, 4096), 2, 46) | {
        "attn_logit_softcapping": keys.number("attn_logit_softcapping", 50.0) or None,
        "final_logit_softcapping": keys.number("final_logit_softcapping", 30.0) or None,
    }


def _gemma3(header: Header) -> Json:
    keys = header.keys
    return _gemma(header, "gemma3_text", _window(keys), 6, 62) | {
        "rope_local_base_freq": keys.positive("rope.freq_base_swa", 10000.0),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0.0) or None,
    }


def _gpt2(header: Header) -> Json:
    keys = header.keys
    return {
        "model_type": "gpt2",
        "n_embd": keys.size("embedding_length"),
        "n_inner": keys.size("feed_forward_length"),
        "n_layer": keys.size("block_count"),
        "n_head": keys.size("attention.head_count"),
        "n_positions": keys.size("context_length"),
        "layer_norm_epsilon": keys.number("attention.layer_norm_epsilon"),
    }


CONFIGS: dict[str, Callable[[Header], Json]] = {
    "llama": _llama,
    "smollm3": _smollm3,
    "qwen2": lambda header: _decoder(header, "qwen2"),
    "qwen3": lambda header: _decoder(header, "qwen3"),
    "qwen3moe": _qwen3_moe,
    "phi3": _phi3,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gpt2": _gpt2,
}


def config_of(architecture: str, header: Header) -> Json:
    """All but what the vocabulary decides."""
    keys = header.keys
    if not keys.flag("attention.causal", True) or keys.get("pooling_type"):
        keys.refuse("by its attention.causal or pooling_type, this model does not predict the next token")
    return CONFIGS[architecture](header) | {"tie_word_embeddings": "output.weight" not in header.tensors}
