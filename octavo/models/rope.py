"""A config's rotary settings as a `RopeSpec`. Each type of scaling reads the keys that transformers reads."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from octavo.core import checks
from octavo.models.architecture import RopeSpec
from octavo.models.settings import Settings

ORIGINAL = "original_max_position_embeddings"
# "dynamic" changes nothing until a sequence outgrows max_position_embeddings, and none may.
ROPE_TYPES = ("default", "dynamic", "linear", "llama3", "yarn", "longrope")
YARN_OPTIONS = ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")  # for which 0 means absent
MAX_CONTEXT = 2**30


def rope_parameters(c: Settings) -> dict[str, Any]:
    """All the rotary settings, in the one mapping that newer configs have. Older ones scatter them."""
    newer = c.mapping("rope_parameters")
    given = without_nulls(c.mapping("rope_scaling") or newer)
    parameters = {key: c.get(key) for key in ("rope_theta", "partial_rotary_factor")} | given
    if newer.get("rope_theta") not in (None, parameters["rope_theta"]):
        c.refuse(
            f"rope_scaling takes the place of rope_parameters, whose rope_theta = {newer['rope_theta']!r} "
            "would be lost; keep only one of the two"
        )
    return parameters | without_nulls({ORIGINAL: c.get(ORIGINAL)})


def without_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def rope_type(parameters: Mapping[str, Any]) -> object:
    return parameters.get("rope_type") or parameters.get("type") or "default"


def read_rope(c: Settings, parameters: Mapping[str, Any], head_dim: int, partial: bool = False) -> RopeSpec:
    """Only a family that can be `partial` heeds partial_rotary_factor."""
    p = Settings(c.op, parameters, {})
    kind = checks.one_of(c.op, "rope_type", rope_type(parameters), ROPE_TYPES)
    share = p.positive("partial_rotary_factor", 1.0)
    if share > 1 or (share < 1 and not partial and kind != "default"):
        c.refuse(f"partial_rotary_factor = {share} is not supported for {c.get('model_type')}")
    dim = int(head_dim * share) if partial else head_dim
    rope = RopeSpec(dim, p.positive("rope_theta", 10000.0), c.size("max_position_embeddings"))
    if kind == "longrope":
        rope = _longrope(p, rope)
    elif kind not in ("default", "dynamic"):
        rope = _stretched(p, rope, kind)
    try:
        rope.rotary()
    except (TypeError, ValueError) as error:
        raise type(error)(f"{c.op}: {error}") from None
    return rope


def _stretched(p: Settings, rope: RopeSpec, kind: str) -> RopeSpec:
    trained = rope.context if kind == "linear" else p.positive(ORIGINAL, rope.context)
    factor = p.positive("factor", rope.context / trained if kind == "yarn" else None)
    scaling: dict[str, object] = {"rope_type": kind, "factor": factor}
    if kind != "linear":
        scaling[ORIGINAL] = trained
    if kind == "llama3":
        scaling |= {key: p.positive(key) for key in ("low_freq_factor", "high_freq_factor")}
        return replace(rope, scaling=tuple(scaling.items()))
    if kind == "yarn":
        scaling |= {key: p.positive(key) for key in YARN_OPTIONS if p.get(key)}
        scaling["attention_factor"] = p.optional_positive("attention_factor")
        scaling["truncate"] = p.flag("truncate", True)
    context = max(rope.context, int(min(trained * factor, MAX_CONTEXT)))
    return replace(rope, scaling=tuple(scaling.items()), context=context)


def _longrope(p: Settings, rope: RopeSpec) -> RopeSpec:
    """transformers changes from the short factors to the long ones, for all of a sequence's tokens, once it
    outgrows the original context. Here a token's keys never change, so a loaded model has one or the other.
    """
    trained = p.size(ORIGINAL, rope.context, least=2)
    stretch = max(p.positive("factor", rope.context / trained), 1)
    gain = p.positive("attention_factor", math.sqrt(1 + math.log(stretch, trained)))

    def divided(key: str) -> RopeSpec:
        divisors = tuple(checks.positive(p.op, f"each of {key}", value) for value in p.sequence(key))
        if len(divisors) != rope.dim // 2:
            raise ValueError(f"{p.op}: {key} must have {rope.dim // 2} numbers; got {len(divisors)}")
        scaling = {"rope_type": "divisors", "divisors": divisors, "attention_factor": gain}
        return replace(rope, scaling=tuple(scaling.items()))

    short = divided("short_factor")
    long = divided("long_factor")
    if short == long or trained >= rope.context:
        return short
    return replace(short, context=trained, longer=long)
