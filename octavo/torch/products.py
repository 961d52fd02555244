"""The eager product with one weight. For one row, `Repeat` would take longer than the kernel."""

from collections.abc import Hashable
from threading import get_ident

import torch

from octavo.core.repeat import Pinned, Repeat
from octavo.quant.linear import linear
from octavo.quant.weight import QuantizedWeight
from octavo.torch.modes import plain

MAX_PINNED = 8  # calls for each weight
MAX_PINNED_ROWS = 64  # more hide the cost of the ordinary way


class Product:
    """`linear` with one weight. On the CPU it keeps recent small calls, with all but x and y filled in."""

    def __init__(self, weight: QuantizedWeight) -> None:
        self.weight = weight
        self._calls: dict[Hashable, tuple[Pinned, tuple[int, ...]]] = {}

    def run(self, x: torch.Tensor, bias: torch.Tensor | None, precision: str) -> torch.Tensor:
        if not x.is_cpu or x.is_nested or not x.is_contiguous() or x.is_neg():
            return linear(plain(x), self.weight, plain(bias), precision=precision)
        biased = None if bias is None else (bias.data_ptr(), bias.shape, bias.stride(), bias.dtype)
        key = (x.shape, x.dtype, biased, precision, get_ident())  # a plan's scratch is one thread's
        call = self._calls.get(key)
        if call is None:
            return self._run_and_pin(key, plain(x), plain(bias), precision)
        pinned, shape = call
        y = x.new_empty(*shape)  # which parses faster than a tuple
        pinned.run(x.data_ptr(), y.data_ptr())
        return y

    def _run_and_pin(
        self, key: Hashable, x: torch.Tensor, bias: torch.Tensor | None, precision: str
    ) -> torch.Tensor:
        y = linear(x, self.weight, bias, precision=precision)
        if x.shape[:-1].numel() <= MAX_PINNED_ROWS:
            pinned = Repeat("linear", x, self.weight, bias, None, None, precision, None).pinned()
            if pinned is not None:
                if len(self._calls) >= MAX_PINNED:
                    self._calls = {}
                self._calls[key] = (pinned, tuple(y.shape))
        return y
