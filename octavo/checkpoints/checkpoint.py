"""A model's tensors under Octavo's names, read in blocks from whichever kind of checkpoint holds them."""

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np

from octavo.checkpoints.folder import open_folder
from octavo.checkpoints.gguf.model import open_gguf
from octavo.checkpoints.location import MANIFEST, locate
from octavo.checkpoints.recipe import DEFAULT, FLOATS, Recipe, choose_recipe, rounded, wide_ranging
from octavo.checkpoints.sources import Foreign, Run, Stored, finite, read_blocks, row_runs
from octavo.checkpoints.text import Vocabulary
from octavo.core.device import Device
from octavo.core.dtypes import FLOAT32
from octavo.core.records import Array
from octavo.models.architecture import Names
from octavo.models.tensors import Part, Tensor, model_tensors
from octavo.quant.format import Format
from octavo.quant.parts import Parts, take
from octavo.quant.stored import Weight, dense_weight

COMPARED_ELEMENTS = 1 << 22  # at a time


class Checkpoint:
    """Opening one checks the config, and every tensor's name, dtype and shape.

    `saved` is the recipe of a folder that Octavo wrote. `foreign` names the formats of a model that another
    program has quantized. The weights of both are read just as they are stored.
    """

    def __init__(self, op: str, model: str | os.PathLike[str], revision: str | None = None) -> None:
        self.op = op
        self._model = model
        self.location = locate(op, model, revision)
        self.folder = self.location.folder
        is_folder = self.location.gguf is None
        source = open_folder(op, model, self.location) if is_folder else open_gguf(op, self.location)
        self.architecture = source.architecture
        self.saved = source.saved
        self._files = source.files
        self._stored = source.stored
        self.nbytes = sum(map(os.path.getsize, {stored.path for stored in self._stored.values()}))
        kinds = {stored.kind for stored in self._stored.values() if stored.kind}
        self.foreign = self.saved.foreign if self.saved else ", ".join(sorted(kinds))
        self.tensors = self._find_tensors(source.names)
        self._check_tensors()
        if self.architecture.tied and self.saved is None and self._is_head_a_copy():
            del self.tensors["head"]

    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.folder / (self.location.gguf or ""), self._files)

    def recipe(
        self,
        bits: int | str | None,
        group_size: int | str | None,
        keep_int8: Collection[str] | str,
        budget: float | None = None,
    ) -> Recipe:
        """That which these options ask for. Left to Octavo, a GGUF file stays as it is, even in floats."""
        kept = self.saved
        if kept is None and self.foreign:
            kept = FLOATS._replace(precision="int8", foreign=self.foreign)
        chosen = choose_recipe(self.op, kept, bits, group_size, keep_int8, budget)
        return FLOATS if chosen == DEFAULT and self.location.gguf is not None else chosen

    def floats(self, name: str, rows: Sequence[range], cols: range | None = None) -> np.ndarray:
        """A range of each part's rows, joined. `cols` is None for a vector."""
        op = f"{self.op}: {name}"
        blocks = [stored.floats(op, span, cols) for stored, span in self._blocks(name, rows)]
        if len(blocks) == 1:
            return blocks[0]
        return np.concatenate(blocks, dtype=None if len({block.dtype for block in blocks}) == 1 else FLOAT32)

    def read(
        self, name: str, rows: Sequence[range], cols: range | None, recipe: Recipe, home: Device
    ) -> Weight | Array:
        """A block of a tensor, ready to compute with on `home`."""
        op = f"{self.op}: {name}"
        if cols is None:
            return home.upload(finite(op, self.floats(name, rows)).astype(FLOAT32))
        if self.saved is not None or self.foreign:
            return read_blocks(op, home, self._blocks(name, rows), cols)
        if (format := recipe.format_of(name, "head" not in self.tensors)) is None:
            return dense_weight(home, home.upload(finite(op, self.floats(name, rows, cols))))
        # A scale for a whole row needs all of that row.
        needed = cols if format.group_size else range(self.tensors[name].shape[1])
        weight = rounded(op, name, home, home.upload(self.floats(name, rows, needed)), format)
        return weight if needed == cols else take(weight, range(weight.shape[0]), cols)

    def formats(self, name: str, rows: Sequence[range]) -> list[Run]:
        """How a block of a matrix is stored."""
        return [run for stored, span in self._blocks(name, rows) for run in stored.formats(span)]

    def _holders(self, name: str) -> list[Stored]:
        """Of each part of a tensor."""
        tensor = self.tensors[name]
        found = [self._stored[part.stored] for part in tensor.parts]
        return [stored.transposed() for stored in found] if tensor.transposed else found

    def _blocks(self, name: str, rows: Sequence[range]) -> list[tuple[Stored, range]]:
        parts = zip(self._holders(name), self.tensors[name].parts, rows, strict=True)
        return [
            (stored, range(part.start + span.start, part.start + span.stop)) for stored, part, span in parts
        ]

    def _find_tensors(self, names: Names) -> dict[str, Tensor]:
        """A tied matrix may be stored as the embedding, as the head, or as both."""
        architecture = replace(self.architecture, names=names)
        embed = f"{names.embed}.weight"
        head = "head" if self.saved else f"{names.head}.weight"
        if architecture.tied and not self.saved and embed not in self._stored and head in self._stored:
            self._stored[embed] = self._stored.pop(head)
        tensors = model_tensors(architecture, own_head=head in self._stored or not architecture.tied)
        return {name: _as_saved(name, tensor) for name, tensor in tensors.items()} if self.saved else tensors

    def _check_tensors(self) -> None:
        unused = set(self._stored)
        for name, tensor in self.tensors.items():
            shapes = {part.stored: (part.start + part.rows.size, *tensor.shape[1:]) for part in tensor.parts}
            for missing in (key for key in shapes if key not in self._stored):
                raise ValueError(f"{self.op}: {self._model} lacks the tensor {missing}")
            unused -= shapes.keys()
            for part, stored in zip(tensor.parts, self._holders(name), strict=True):
                self._check_stored(name, stored, shapes[part.stored])
        for name in sorted(unused):
            if not self._is_idle_bias(name):
                raise ValueError(
                    f"{self.op}: {self._model} has the tensor {name}, which its config has no place for"
                )

    def _check_stored(self, name: str, stored: Stored, shape: tuple[int, ...]) -> None:
        start = f"{self.op}: {stored.path}"
        if stored.shape != shape:
            raise ValueError(
                f"{start}: the config gives {stored.name} the shape {shape}; found {stored.shape}"
            )
        stored.check(self.op)
        if self.saved is not None and not self.foreign:
            format = self.saved.format_of(name, "head" not in self.tensors)
            runs = stored.formats(range(shape[0]))
            found = [run.format if isinstance(run.format, Format) else None for run in runs]
            if found not in ([format], [format and wide_ranging(format)]):
                raise ValueError(f"{start}: {stored.name} is not quantized as {MANIFEST} says")

    def _is_idle_bias(self, name: str) -> bool:
        """The first GPTQ tools gave every layer a bias, of zeros if it had none."""
        stored = self._stored[name]
        if not (self.foreign and name.endswith(".bias") and len(stored.shape) == 1):
            return False
        stored.check(self.op)
        return not stored.floats(self.op, range(stored.shape[0]), None).any()

    def _is_head_a_copy(self) -> bool:
        """Whether a stored head equals the embedding. If it differs, transformers too keeps both."""
        if "head" not in self.tensors:
            return False
        n, k = self.tensors["head"].shape
        (head,), (embed,) = self._holders("head"), self._holders("embed")
        if isinstance(head, Foreign) and isinstance(embed, Foreign):  # each new run would read every scale
            return all(map(_are_equal, head.parts(range(n)), embed.parts(range(n))))
        return all(
            self.floats("head", [rows], range(k)).tobytes()
            == self.floats("embed", [rows], range(k)).tobytes()
            for rows in row_runs(range(n), k, COMPARED_ELEMENTS)
        )


def _are_equal(one: Parts, other: Parts) -> bool:
    arrays: Iterable[tuple[Array, Array]] = zip(one[1:], other[1:], strict=True)
    return one.format == other.format and all(np.array_equal(*pair) for pair in arrays)


def _as_saved(name: str, tensor: Tensor) -> Tensor:
    """Our files keep each tensor joined, under our name."""
    parts = []
    start = 0
    for part in tensor.parts:
        parts.append(Part(name, part.rows, start))
        start += part.rows.size
    return Tensor(tuple(parts), tensor.cols)
