"""`Model` and `load_model`."""

import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import asdict
from typing import Any

import numpy as np

from octavo.attention.rows import CACHE_DTYPES
from octavo.core import checks
from octavo.core.device import Device, device_named
from octavo.core.dtypes import dtype_named
from octavo.engine.checkpoint import Checkpoint
from octavo.engine.executor import DEFAULT_CAPACITY, Executor
from octavo.engine.network import Network, Segment
from octavo.engine.partition import Partition, model_mesh
from octavo.engine.ranks import Links, join_ranks
from octavo.engine.recipe import Recipe, choose_recipe
from octavo.engine.request import Options, token_ids
from octavo.engine.text import Vocabulary
from octavo.parallel.group import world
from octavo.parallel.job import job
from octavo.quant.linear import PRECISIONS
from octavo.transformer.cache import StackCache


class Model:
    """A language model; `load_model` makes one. Threads may share it, each with its own cache.

    On several ranks, every rank makes the same calls and gets the same results.
    """

    def __init__(self, network: Network, vocabulary: Vocabulary, recipe: Recipe) -> None:
        self._architecture, self._device, self._vocabulary, self._recipe = (
            network.architecture,
            network.home,
            vocabulary,
            recipe,
        )
        self._nbytes = sum(weight.nbytes for weight in network.weights.values())
        self._owner: Executor | Network = network
        Executor(self)

    def _hand_over(self, executor: Executor) -> Network:
        network = self._owner if isinstance(self._owner, Network) else self._owner._surrender()
        self._owner = self._executor = executor
        return network

    @property
    def vocab_size(self) -> int:
        return self._architecture.vocab

    @property
    def context_length(self) -> int:
        return self._architecture.context

    @property
    def device(self) -> str:
        return self._device.name

    @property
    def nbytes(self) -> int:
        """The memory that this rank's weights take."""
        return self._nbytes

    def encode(self, text: str, *, chat: bool = False) -> list[int]:
        """Token ids; with `chat`, of the text as a user's turn in the model's chat template."""
        return self._vocabulary.encode(
            "encode", checks.instance("encode", "text", text, str), checks.flag("encode", "chat", chat)
        )

    def decode(self, ids: Any) -> str:
        """Text, without special tokens."""
        return self._vocabulary.decode(token_ids("decode", "ids", ids, self.vocab_size))

    def new_cache(
        self,
        capacity: int | None = None,
        *,
        batch: int = 1,
        page_size: int | None = None,
        n_pages: int | None = None,
    ) -> StackCache:
        """A cache for `logits`: `batch` rows of `capacity` tokens (by default the context, up to 4096)."""
        op = "new_cache"
        capacity = min(self.context_length, DEFAULT_CAPACITY) if capacity is None else capacity
        checks.integer(op, "capacity", capacity, 0, self.context_length)
        return self._executor._placed(op).new_cache(op, batch, capacity, page_size, n_pages)

    def logits(self, ids: Any, *, cache: StackCache | None = None, row: int = 0) -> np.ndarray:
        """(tokens, vocab) float32, in host memory. With a cache, `ids` are appended to its `row`."""
        op = "logits"
        network = self._executor._placed(op)

        def checked() -> tuple[list[int], StackCache, int]:
            tokens = token_ids(op, "ids", ids, self.vocab_size)
            used = (
                network.new_cache(op, 1, len(tokens))
                if cache is None
                else checks.instance(op, "cache", cache, StackCache)
            )
            used._check_fits(op, network.home, network.blocks)
            length = int(used._lengths[checks.integer(op, "row", row, 0, len(used._lengths) - 1)]) + len(
                tokens
            )
            if length > self.context_length:
                raise ValueError(f"{op}: {length} tokens exceed the model's context of {self.context_length}")
            return tokens, used, length

        if network.links is None:
            tokens, used, _ = checked()
        else:
            tokens, used, _ = network.links.world.agree(
                op, checked, lambda c: {"ids": hash(tuple(c[0])), "the length": c[2]}
            )
        return network.forward(op, used, [Segment(row, tokens, len(tokens))])

    def generate(
        self,
        prompt: Any,
        max_new_tokens: int = 128,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        chat: bool = False,
        stop_at_eos: bool = True,
    ) -> Any:
        """Continue text or token ids, or a list of either as one batch. Only the new part comes back, in the
        form given, without EOS. Temperature 0 is greedy. Each prompt of a list is sampled as if alone.
        """
        options = Options(max_new_tokens, temperature, top_k, top_p, seed, chat, stop_at_eos)
        requests, several, passes = self._executor._generate("generate", prompt, options)
        for _ in passes:
            pass
        return [request.result() for request in requests] if several else requests[0].result()

    def stream(
        self,
        prompt: Any,
        max_new_tokens: int = 128,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        chat: bool = False,
        stop_at_eos: bool = True,
    ) -> Iterator[Any]:
        """`generate`, as pieces of text or single ids as they come. A list gives (index, piece)."""
        options = Options(max_new_tokens, temperature, top_k, top_p, seed, chat, stop_at_eos)
        requests, several, passes = self._executor._generate("stream", prompt, options)

        def pieces() -> Iterator[Any]:
            for _ in passes:
                for index, request in enumerate(requests):
                    fresh, request.pieces = request.pieces, []
                    yield from ((index, piece) for piece in fresh) if several else fresh
                    if request.error is not None:
                        raise request.error

        return pieces()

    def __repr__(self) -> str:
        a, recipe = self._architecture, self._recipe
        weights = f"bits={recipe.bits}, group_size={recipe.group_size}"
        return f"Model({a.family}, layers={a.n_layers}, {weights}, device={self.device!r})"


def with_progress(names: list[str], label: str, shown: bool) -> Iterable[str]:
    """A bar on stderr, if that is a terminal."""
    if not shown:
        return names
    from tqdm import tqdm

    return tqdm(names, desc=label, unit=" tensors", leave=False, disable=None)


def load_model(
    name_or_folder: str | os.PathLike[str],
    *,
    bits: int | str | None = "auto",
    group_size: int | str | None = "auto",
    precision: str = "fast",
    kv_dtype: Any = "float16",
    device: str = "cpu",
    keep_int8: Collection[str] | str = "auto",
    tensor_parallel: int = 1,
    pipeline_parallel: int = 1,
    progress: bool = True,
) -> Model:
    """Load a Llama, Mistral, Qwen2, Qwen3 or GPT-2 safetensors checkpoint, quantizing tensor by tensor.

    "auto" means as saved, or else 8 bits in groups of 64; `bits=None` keeps the floats. With `bits=4`, the
    kinds of matrix in `keep_int8` (the embedding and the head, by default) stay int8. Under `mpiexec`, the
    two parallel degrees must multiply to the number of ranks, and each rank reads only its own share.
    """
    op = "load_model"
    rank, ranks = join_ranks(op, tensor_parallel, pipeline_parallel)
    checks.one_of(op, "precision", precision, PRECISIONS)
    kv_dtype = dtype_named(op, "kv_dtype", kv_dtype, CACHE_DTYPES)

    def open_files() -> tuple[Checkpoint, Vocabulary, Recipe, Partition, Device]:
        home = device_named(op, device)
        if ranks > 1 and device == "cuda":
            home = home.sibling(job().local_rank)
        checkpoint = Checkpoint(op, name_or_folder)
        recipe = choose_recipe(op, checkpoint.saved, bits, group_size, keep_int8)
        mesh = model_mesh(op, checkpoint.architecture, tensor_parallel, pipeline_parallel)
        partition = Partition(checkpoint.architecture, mesh, rank, recipe.group_size if recipe.bits else None)
        return checkpoint, Vocabulary(checkpoint.folder), recipe, partition, home

    def summary(opened: tuple[Checkpoint, Vocabulary, Recipe, Partition, Device]) -> dict[str, Any]:
        checkpoint, vocabulary, recipe, partition, _ = opened
        settings = {
            "mesh": partition.mesh.shape,
            "precision": precision,
            "kv_dtype": str(kv_dtype),
            "eos": sorted(vocabulary.stops),
        }
        return {
            **asdict(checkpoint.architecture),
            **recipe._asdict(),
            **settings,
            "head": "head" in checkpoint.tensors,
        }

    checkpoint, vocabulary, recipe, partition, home = (
        open_files() if ranks == 1 else world().agree(op, open_files, summary)
    )

    def read_weights() -> dict[str, Any]:
        tensors = checkpoint.tensors
        names = [name for name in tensors if partition.holds(name, "head" not in tensors)]
        label = "quantizing" if recipe.bits and not checkpoint.saved else "loading"
        with home.current():
            weights = {
                name: checkpoint.read(name, *partition.block(tensors[name]), recipe, home)
                for name in with_progress(names, label, progress and rank == 0)
            }
            home.release()  # what the floats passed through, on the device and in pinned memory
        return weights

    weights = read_weights() if ranks == 1 else world().agree(op, read_weights)
    links = None if ranks == 1 else Links(partition, checkpoint.tensors)
    return Model(Network(partition, weights, home, precision, kv_dtype, links), vocabulary, recipe)
