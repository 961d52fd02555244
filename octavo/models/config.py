"""A config.json as an `Architecture`, by way of its family's module in `families`."""

import json
import pkgutil
import re
from importlib import import_module
from pathlib import Path
from typing import Any

from octavo.core import checks
from octavo.core.forking import LOADING
from octavo.models import families
from octavo.models.architecture import Architecture
from octavo.models.settings import Settings

# Keys that transformers heeds and Octavo does not, with the values that turn them off.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "quantization_config": ({},),
    "pruned_heads": ({},),
    "per_layer_config": ({},),
    "add_cross_attention": (False,),
    "is_encoder_decoder": (False,),
    "is_causal": (True,),
}
OTHER_TASKS = re.compile(r"For(\w+Classification|QuestionAnswering|MultipleChoice|RewardModel|MaskedLM)")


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


def read_architecture(path: Path) -> Architecture:
    return architecture_of(str(path), read_json(path))


def model_types() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(families.__path__))


def architecture_of(op: str, config: dict[str, Any]) -> Architecture:
    """The architecture that the contents of a config.json describe. Errors start with `op`."""
    model_type = checks.one_of(op, "model_type", config.get("model_type"), model_types())
    with LOADING:
        family = import_module(f"{families.__name__}.{model_type}")
    c = Settings(op, config, family.DEFAULTS)
    for name in c.sequence("architectures", []):
        if OTHER_TASKS.search(str(name)):
            c.refuse(f"architectures has {name}, which does not predict the next token")
    for key, off in UNSUPPORTED.items():
        if c.get(key) not in (None, *off):
            c.refuse(f"{key} = {c.get(key)!r} is not supported")
    return family.describe(c)
