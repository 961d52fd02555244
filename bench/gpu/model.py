"""A whole model with Llama-3-8B's shapes and random weights, through `generate`."""

import time
from collections.abc import Iterator
from statistics import median

import cupy
import torch

import octavo as ov
from bench.gpu import timing
from bench.gpu.timing import COPY, Table, as_cupy, normal
from octavo.engine.loading import build_model

CONFIG = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "tie_word_embeddings": False,
}
PROMPT, STEPS, LONG_PROMPT = 512, 64, 4096
KV_BYTES = 32 * 2 * 8 * 128 * 2  # of a token
EMBEDDING_BYTES = 128256 * 4096 * 17 // 16  # int8 with its scales, of which a step reads only a row


def _random(name: str, shape: tuple[int, ...]) -> cupy.ndarray:
    values = normal(*shape)
    return as_cupy(1 + values / 10 if len(shape) == 1 else values / shape[1] ** 0.5)


def _seconds(model: ov.Model, batch: int, prompt: int, new_tokens: int) -> float:
    prompts = torch.randint(CONFIG["vocab_size"], (batch, prompt)).tolist()
    start = time.perf_counter()
    model.generate(prompts, new_tokens, stop_at_eos=False, speculate=False)
    return time.perf_counter() - start


def _rows(bits: int) -> Iterator[dict[str, str]]:
    model = build_model(CONFIG, _random, device="cuda", bits=bits, keep_int8=["embed"])
    seconds_a_byte = timing.race({COPY: timing.copier()})[COPY]
    for batch in (1, 16, 64):
        prompt = PROMPT if batch == 1 else PROMPT // 4
        rounds = [
            _seconds(model, batch, prompt, 8 + STEPS) - _seconds(model, batch, prompt, 8) for _ in range(4)
        ]
        step = median(rounds[1:]) / STEPS  # the first round plans and compiles
        read = model.nbytes - EMBEDDING_BYTES + batch * (prompt + 8 + STEPS // 2) * KV_BYTES
        yield {
            "work": f"int{bits}, decoding {batch} after {prompt} tokens",
            "ms": f"{1000 * step:.2f}",
            "tokens/s": f"{batch / step:,.0f}",
            "/ copy": f"{read * seconds_a_byte / step:.0%}",
        }
    prefill = median([_seconds(model, 1, LONG_PROMPT, 1) for _ in range(4)][1:])
    yield {
        "work": f"int{bits}, a prompt of {LONG_PROMPT:,}",
        "ms": f"{1000 * prefill:.1f}",
        "tokens/s": f"{LONG_PROMPT / prefill:,.0f}",
    }


def measure() -> list[Table]:
    about = (
        "Llama-3-8B's shapes with random weights in groups of 64, greedy, by the host's clock around "
        "`generate`. `/ copy` counts the weights and the cache that a step must read."
    )
    return [Table("A whole model", about, [row for bits in (8, 4) for row in _rows(bits)])]
