"""Spending a budget of bytes on a model's matrices, where they remove the most error."""

from collections.abc import Mapping
from math import ceil, floor, prod

import numpy as np

from octavo.checkpoints.recipe import rotated_format
from octavo.models.tensors import Tensor, stack_of
from octavo.quant.format import Format

# The squared error of a rotated, calibrated weight is proportional to 4**-bits, times this for its groups.
GROUP_ERRORS = {None: 2.0, 128: 1.19, 64: 1.0, 32: 0.8}
# From the smallest to the most accurate. Groups of 32 slow prefill, and below 8 bits a wider code gains more.
LADDER = (
    rotated_format(4, None),
    *(rotated_format(bits, group_size) for bits in (4, 5, 6, 8) for group_size in (128, 64)),
    rotated_format(8, 32),
)
ERRORS = np.array([GROUP_ERRORS[format.group_size] / 4**format.bits for format in LADDER])


class Budget:
    """The bytes that the quantized matrices may take, and what each would take in each format.

    Matrices that must share a format, as a layer's experts do, count as one, under the name of their stack.
    """

    def __init__(
        self, op: str, bits: float, tensors: Mapping[str, Tensor], fixed: Mapping[str, int], device_kind: str
    ) -> None:
        """`fixed` has the bytes of each tensor that stays float."""
        self.members: dict[str, list[str]] = {}
        for name in tensors:
            if name not in fixed:
                self.members.setdefault(stack_of(name), []).append(name)
        sizes = []
        for names in self.members.values():
            n, k = tensors[names[0]].shape
            sizes.append([len(names) * format.nbytes(n, k, device_kind) for format in LADDER])
        self._sizes = np.array(sizes)
        weights = sum(prod(tensor.shape) for tensor in tensors.values() if tensor.cols is not None)
        self._room = floor(bits * weights / 8) - sum(fixed.values())
        fitting = np.flatnonzero(self._sizes.sum(axis=0) <= self._room)
        if not len(fitting):
            least = int(self._sizes[:, 0].sum()) + sum(fixed.values())
            raise ValueError(
                f"{op}: a budget of {bits:g} bits a weight cannot be met; "
                f"the least for this model is {ceil(800 * (least + 1) / weights) / 100:.2f}"
            )
        self._uniform = int(fitting[-1])

    @property
    def is_ample(self) -> bool:
        """Whether every matrix can have the most accurate format, so that there is nothing to choose."""
        return self._uniform == len(LADDER) - 1

    def spent_evenly(self) -> dict[str, Format]:
        """The most accurate format that all the matrices can have at once."""
        return dict.fromkeys(self.members, LADDER[self._uniform])

    def spent_on(self, harm: Mapping[str, float]) -> dict[str, Format]:
        """The formats that do the least harm in all, given what each matrix does when `spent_evenly`.

        From the smallest formats, it keeps taking the step that fits and removes the most harm for a byte.
        """
        harms = np.outer([max(harm[name], np.finfo(np.float32).tiny) for name in self.members], ERRORS)
        stacks = np.arange(len(harms))
        chosen = np.zeros(len(harms), int)
        while True:
            sizes = self._sizes[stacks, chosen]
            extra = self._sizes - sizes[:, None]
            gains = (harms[stacks, chosen, None] - harms) / np.maximum(extra, 1)
            gains[extra > self._room - sizes.sum()] = 0
            stack, rung = np.unravel_index(gains.argmax(), gains.shape)
            if gains[stack, rung] <= 0:
                return {name: LADDER[rung] for name, rung in zip(self.members, chosen, strict=True)}
            chosen[stack] = rung
