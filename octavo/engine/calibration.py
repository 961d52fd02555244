"""Quantizing a whole model with the help of sample text: calibrating its matrices, and fitting a budget.

With a budget, every matrix is first rounded plainly to one format that fits, and that model writes the
samples and shows which matrices matter. Once the formats are chosen, each matrix is replaced by its
calibrated form. So only one quantized model is ever in memory, beside one layer and its inputs.

All of it runs on the CPU, so a model has the same weights whichever device it is for.
"""

from collections import defaultdict
from collections.abc import Iterable
from math import isfinite

import numpy as np

from octavo.checkpoints.checkpoint import Checkpoint
from octavo.checkpoints.recipe import DEFAULT, FLOATS, Recipe, rounded
from octavo.checkpoints.text import Vocabulary
from octavo.core.cpu.device import CPU
from octavo.core.dtypes import FLOAT32, INT8
from octavo.engine.assembly import Weights
from octavo.engine.budget import Budget
from octavo.engine.engine import Engine
from octavo.engine.layerwise import embedded, head_inputs, layer_function, names_by_layer
from octavo.engine.network import Network
from octavo.engine.partition import whole_partition
from octavo.engine.progress import with_progress
from octavo.engine.samples import PROBE_LENGTH, Texts, given_samples, probes_among, written_samples
from octavo.engine.sensitivity import measure_harm
from octavo.quant.calibration import calibrated, hessian_of
from octavo.quant.parts import assemble, parts_of

# A model meets text that is unlike its samples, so it is damped far more than `quantize` damps a weight; and
# more again for each column that a token has to tell about. This also keeps a tied table fit to be looked up.
DAMPING = 0.2
DAMPING_PER_COLUMN = 0.5


def needs_samples(
    op: str, checkpoint: Checkpoint, recipe: Recipe, calibration: list[str] | str | None
) -> bool:
    """Whether the weights must come from `fitted_weights`. Texts that could not be used are refused."""
    is_quantized = checkpoint.foreign or (checkpoint.saved is not None and checkpoint.saved.bits is not None)
    if not isinstance(calibration, list):
        return recipe.budget is not None and not is_quantized
    if is_quantized:
        raise ValueError(f"{op}: this model is already quantized; calibrate the original checkpoint")
    if recipe.bits is None:
        raise ValueError(f"{op}: the weights stay float, so there is nothing to calibrate")
    return True


def fitted_weights(
    op: str,
    checkpoint: Checkpoint,
    vocabulary: Vocabulary,
    recipe: Recipe,
    calibration: list[str] | str | None,
    device_kind: str,
    progress: bool,
) -> tuple[Weights, Recipe]:
    """A checkpoint's weights on the CPU, and the recipe that they follow, with a budget's choices in it."""
    a = checkpoint.architecture
    fitter = _Fitter(op, checkpoint, progress)
    samples = given_samples(op, calibration, a, vocabulary) if isinstance(calibration, list) else []
    if recipe.budget is not None:
        fixed = {name: weight.nbytes for name, weight in fitter.weights.items() if weight is not None}
        budget = Budget(op, recipe.budget, checkpoint.tensors, fixed, device_kind)
        recipe = recipe.with_formats(budget.spent_evenly())
        fitter.round_plainly(recipe)
        samples = samples or fitter.write(vocabulary, recipe, probes_only=calibration is None)
        if not budget.is_ample:
            probes = probes_among(samples)
            if isinstance(calibration, list) and sum(map(len, probes)) < PROBE_LENGTH:  # too few to judge by
                probes = fitter.write(vocabulary, recipe, probes_only=True)
            harm = measure_harm(a, fitter.weights, budget.members, fitter.read_floats, probes, progress)
            if not all(map(isfinite, harm.values())):
                raise FloatingPointError(
                    f"{op}: the model's logits are NaN or infinite, so it cannot be measured"
                )
            recipe = recipe.with_formats(budget.spent_on(harm))
    if calibration is None:
        fitter.round_plainly(recipe)
    else:
        fitter.calibrate(recipe, samples)
    return fitter.weights, recipe


class _Inputs:
    """What the matrices of one layer are multiplied by, as the layer runs."""

    def __init__(self) -> None:
        """Names here are those within a layer: "qkv", or "experts.3.up"."""
        self._seen: defaultdict[str, list[np.ndarray]] = defaultdict(list)

    def watch(self, _: int, name: str, x: np.ndarray, chosen: np.ndarray | None) -> None:
        if chosen is None:
            self._seen[name].append(x.copy())
            return
        for expert in np.unique(chosen):
            tokens, slots = np.nonzero(chosen == expert)
            rows = x[tokens] if x.ndim == 2 else x[tokens, slots]
            self._seen[name.replace("experts.", f"experts.{expert}.")].append(rows)

    def take(self, name: str, k: int) -> np.ndarray:
        """(tokens, k), which is then forgotten. An expert may have had no token."""
        return np.concatenate([np.empty((0, k), FLOAT32), *self._seen.pop(name, ())])


class _Fitter:
    """A model's weights as they are worked on. Each step replaces the matrices, one at a time."""

    def __init__(self, op: str, checkpoint: Checkpoint, progress: bool) -> None:
        self._op = op
        self._checkpoint = checkpoint
        self._progress = progress
        self._tied = "head" not in checkpoint.tensors
        kept = [name for name in checkpoint.tensors if DEFAULT.format_of(name, self._tied) is None]
        self._matrices = [name for name in checkpoint.tensors if name not in kept]
        self.weights: Weights = dict.fromkeys(checkpoint.tensors) | self.read_floats(kept)

    def _read(self, names: Iterable[str], recipe: Recipe) -> Weights:
        tensors = self._checkpoint.tensors
        return {name: self._checkpoint.read(name, *tensors[name].whole, recipe, CPU) for name in names}

    def read_floats(self, names: list[str]) -> Weights:
        return self._read(names, FLOATS)

    def round_plainly(self, recipe: Recipe) -> None:
        for name in with_progress(self._matrices, "quantizing", self._progress):
            self.weights |= self._read([name], recipe)

    def write(self, vocabulary: Vocabulary, recipe: Recipe, probes_only: bool) -> Texts:
        """Have the model, as it is now, write its samples."""
        network = Network(whole_partition(self._checkpoint.architecture), self.weights, CPU, "int8", INT8)
        writer = Engine(network, CPU, vocabulary, recipe, reuse_bytes=0)
        return written_samples(self._op, writer, probes_only, self._progress)

    def calibrate(self, recipe: Recipe, texts: Texts) -> None:
        """Round each matrix for the inputs that it gets from `texts`.

        Those come from layers of 8 bits, which are as good as floats for this, and several times as fast.
        """
        a = self._checkpoint.architecture
        by_layer = names_by_layer(self._checkpoint.tensors)
        matrices = names_by_layer(self._matrices)
        streams = embedded(a, self.weights | self._read(["embed"], DEFAULT), texts)
        for index in with_progress(range(a.n_layers), "calibrating", self._progress, "layers"):
            inputs = _Inputs()
            layer = layer_function(a, self._read(by_layer[index], DEFAULT), index, "int8", inputs.watch)
            streams = layer(streams)
            del layer  # and its buffers, before the largest Hessian is made
            for name in matrices[index]:
                own = name.removeprefix(f"layers.{index}.")
                k = self._checkpoint.tensors[name].shape[1]
                self._round(name, recipe, *self._hessian(name, inputs.take(own, k)))
        head = "embed" if self._tied else "head"
        self._round(head, recipe, *self._hessian(head, head_inputs(a, self.weights, streams)))
        if not self._tied:  # the table is only looked up, so it has no inputs
            self.weights |= self._read(["embed"], recipe)

    def _hessian(self, name: str, x: np.ndarray) -> tuple[np.ndarray, float]:
        """That of the inputs `x`, which are spoilt, and how much to damp it."""
        tokens, k = x.shape
        hessian = hessian_of(f"{self._op}: calibrating {name}", x, overwrite=True)
        return hessian, DAMPING + DAMPING_PER_COLUMN * k / max(tokens, 1)

    def _round(self, name: str, recipe: Recipe, hessian: np.ndarray, damping: float) -> None:
        op = f"{self._op}: {name}"
        format = recipe.format_of(name, self._tied)
        assert format is not None
        w = self._checkpoint.floats(name, *self._checkpoint.tensors[name].whole)
        plain = parts_of(rounded(op, name, CPU, w, format))
        self.weights[name] = assemble(op, CPU, calibrated(op, w, plain, hessian, damping))
