"""Whole-model peers behind one interface, and the checkpoints that they need."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from types import SimpleNamespace

import llama_cpp
import numpy as np
import torch
import transformers

import octavo as ov

CONTEXT = 4096


class Isolated:
    """An engine in a process of its own. llama.cpp is slower beside other engines' thread pools.

    An engine has `logits(ids)`, and `tokens(prompt, most)`, an iterator of greedy tokens.
    """

    def __init__(self, kind, *args, **options):
        self.kind, self._process = kind, ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.call(_create, kind, args, options)

    def call(self, function, *args):
        return self._process.submit(function, *args).result()

    def close(self):
        self._process.shutdown()


_held = SimpleNamespace()  # in an engine's process


def _create(kind, args, options):
    torch.set_num_threads(ov.get_num_threads())
    _held.engine = kind(*args, **options)


def logits(ids):
    return _held.engine.logits(ids)


def weight_bytes():
    return _held.engine.model.nbytes


def begin(prompt, most):
    """Start an answer, and take its first token."""
    _held.tokens = _held.engine.tokens(prompt, most)
    next(_held.tokens)


def take(count):
    assert len(list(islice(_held.tokens, count))) == count


class Octavo:
    def __init__(self, folder, **options):
        self.model = ov.load_model(folder, reuse_bytes=0, **options)
        self.logits = self.model.logits

    def tokens(self, prompt, most):
        return self.model.stream(prompt, most, stop_at_eos=False, speculate=False)


@llama_cpp.llama_log_callback
def _quiet(level, text, data):
    pass


class LlamaCpp:
    """Through the C API, which has less overhead than the package's `Llama` class."""

    def __init__(self, path, flash, q8_cache=False):
        llama_cpp.llama_log_set(_quiet, None)
        llama_cpp.llama_backend_init()
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        self.vocab = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model))
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = options.n_batch = CONTEXT
        options.n_threads = options.n_threads_batch = ov.get_num_threads()
        options.flash_attn_type = int(flash)
        if q8_cache:  # which needs flash attention
            options.type_k = options.type_v = llama_cpp.GGML_TYPE_Q8_0
        self.context = llama_cpp.llama_init_from_model(self.model, options)
        self.batch = llama_cpp.llama_batch_init(CONTEXT, 0, 1)

    def _decode(self, ids, start, wanted):
        if not start:
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)
        batch = self.batch
        batch.n_tokens = len(ids)
        for i, token in enumerate(ids):
            batch.token[i], batch.pos[i], batch.n_seq_id[i], batch.seq_id[i][0] = token, start + i, 1, 0
            batch.logits[i] = i >= len(ids) - wanted
        assert llama_cpp.llama_decode(self.context, batch) == 0
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self.context), (wanted, self.vocab))

    def logits(self, ids):
        return self._decode(ids, 0, len(ids)).copy()

    def tokens(self, prompt, most):
        ids, start = prompt, 0
        for _ in range(most):
            ids, start = [int(self._decode(ids, start, 1).argmax())], start + len(ids)
            yield ids[0]


class Transformers:
    def __init__(self, folder):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def logits(self, ids):
        with torch.no_grad():
            return self.model(torch.tensor([ids])).logits[0].numpy()

    def tokens(self, prompt, most):
        ids, past = torch.tensor([prompt]), None
        for _ in range(most):
            with torch.no_grad():
                output = self.model(ids, past_key_values=past, logits_to_keep=1)
            ids, past = output.logits.argmax(-1), output.past_key_values
            yield int(ids)


class CTranslate2:
    """It generates ahead on a thread of its own, so it is timed in whole calls."""

    def __init__(self, name, folder):
        import ctranslate2

        ctranslate2.converters.TransformersConverter(name).convert(
            str(folder), quantization="int8", force=True
        )
        self.generator = ctranslate2.Generator(
            str(folder), compute_type="int8", intra_threads=ov.get_num_threads()
        )
        self.spell = transformers.AutoTokenizer.from_pretrained(name).convert_ids_to_tokens

    def logits(self, ids):
        return np.array(self.generator.forward_batch([ids]))[0]

    def tokens(self, prompt, most):
        (result,) = self.generator.generate_batch(
            [self.spell(prompt)], min_length=most, max_length=most, include_prompt_in_result=False
        )
        return iter(result.sequences_ids[0])
