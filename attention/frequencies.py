"""Rotary frequencies, with the scalings that stretch a model's context, named as in `config.json`."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from octavo.core import checks

_ORIGINAL = "original_max_position_embeddings"
_REQUIRED = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL),
    "yarn": ("factor", _ORIGINAL),
    "divisors": ("divisors",),  # one for each pair: half of a config's "longrope"
}
_OPTIONAL = {
    "yarn": ("beta_fast", "beta_slow", "attention_factor", "mscale", "mscale_all_dim", "truncate"),
    "divisors": ("attention_factor",),
}


def frequencies(
    op: str, dim: int, theta: float, scaling: Mapping[str, Any] | None
) -> tuple[np.ndarray, float]:
    """Radians a position for each of the dim / 2 pairs, and a gain on cos and sin."""
    base = theta ** (-np.arange(0, dim, 2) / dim)
    if scaling is None:
        return base, 1.0
    if not isinstance(scaling, Mapping):
        raise TypeError(f"{op}: scaling must be a mapping with a rope_type; got {scaling!r}")
    given = {key: value for key, value in scaling.items() if value is not None}
    older_name = given.pop("type", None)
    kind = checks.one_of(op, "rope_type", given.pop("rope_type", older_name), _REQUIRED)
    for key in _REQUIRED[kind]:
        if key not in given:
            raise ValueError(f"{op}: {kind} rope scaling needs {key}")
    for key in given:
        if key not in _REQUIRED[kind] + _OPTIONAL.get(kind, ()):
            raise ValueError(f"{op}: {kind} rope scaling does not support {key}")
    truncate = checks.flag(op, "truncate", given.pop("truncate", True))
    divisors = [checks.positive(op, "each of divisors", value) for value in given.pop("divisors", ())]
    p = {key: checks.positive(op, key, value) for key, value in given.items()}
    if kind == "default":
        return base, 1.0
    if kind == "divisors":
        if len(divisors) != len(base):
            raise ValueError(f"{op}: divisors must have {len(base)} numbers; got {len(divisors)}")
        return base / divisors, p.get("attention_factor", 1.0)

    # Each scaling slows some pairs by the factor, and blends into those that it keeps.
    kept = np.zeros_like(base)
    gain = 1.0
    if kind == "llama3":
        if p["high_freq_factor"] <= p["low_freq_factor"]:
            raise ValueError(
                f"{op}: high_freq_factor must exceed low_freq_factor; got {p['high_freq_factor']}"
            )
        turns = base * p[_ORIGINAL] / math.tau
        kept = (turns - p["low_freq_factor"]) / (p["high_freq_factor"] - p["low_freq_factor"])
    elif kind == "yarn":
        if theta <= 1:
            raise ValueError(f"{op}: yarn rope scaling needs theta above 1; got {theta}")
        kept, gain = _yarn(dim, theta, p, truncate)
    kept = kept.clip(0, 1)
    return base * (kept + (1 - kept) / p["factor"]), gain


def _yarn(dim: int, theta: float, p: dict[str, float], truncate: bool) -> tuple[np.ndarray, float]:
    def pair_that_turns(times: float) -> float:
        return dim / 2 * math.log(p[_ORIGINAL] / (times * math.tau), theta)

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * max(math.log(p["factor"]), 0)

    low = pair_that_turns(p.get("beta_fast", 32))
    high = pair_that_turns(p.get("beta_slow", 1))
    if truncate:
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, dim - 1)
    both = "mscale" in p and "mscale_all_dim" in p
    gain = magnitude(p["mscale"]) / magnitude(p["mscale_all_dim"]) if both else magnitude(1)
    return 1 - (np.arange(dim // 2) - low) / (high - low or 1e-3), p.get("attention_factor", gain)
