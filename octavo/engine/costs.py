"""What a pass costs, and so which guesses are worth checking.

Costs come from counts and never from a clock, so that ranks agree and a call repeats. Their unit is a decode
step of one short row. The CPU's were measured with int8 weights and AVX-512. A GPU's are cautious estimates.
"""

from collections import Counter
from functools import cache, lru_cache
from itertools import accumulate
from math import prod
from operator import mul
from typing import TypeAlias

from octavo.core.arithmetic import round_up
from octavo.core.dtypes import BITS
from octavo.engine.lookup import Guess
from octavo.engine.network import Network
from octavo.engine.shapes import size_class
from octavo.models.architecture import Architecture
from octavo.models.tensors import model_tensors, share_read
from octavo.quant.stored import contents

# What guesses must gain. On a GPU, the host has to see a pass's tokens before it can queue the next.
MARGIN = {"cpu": 1.03, "cuda": 1.35}
FEW_TOKENS = (1.0, 1.12, 1.35, 1.4)  # on the CPU, these are multiplied almost as fast as the weights arrive
CPU_TOKEN = 0.27  # beyond them, where tiles of four are limited by arithmetic
GPU_TOKEN = 1 / 64
SCORING = 0.55  # the share of a decode step's attention that each further query repeats
GPU_DRAFT_LATENCY = 0.15  # that a draft's pass costs there besides its weights

Chains: TypeAlias = dict[int, list[Guess]]  # by row


@cache
def product_cost(kind: str, tokens: int, decoding: bool) -> float:
    """Of a pass's products, with its padding."""
    tokens = size_class(kind, tokens, decoding)
    if kind == "cuda":
        return 1 + GPU_TOKEN * (tokens - 1)
    return FEW_TOKENS[tokens - 1] if tokens <= len(FEW_TOKENS) else CPU_TOKEN * round_up(tokens, 4)


@lru_cache(8)  # each call of a model asks, and experts make for thousands of tensors
def _weights_by_share(a: Architecture) -> Counter[float]:
    """The numbers of weights, by how likely a token is to need them."""
    sizes: Counter[float] = Counter()
    for name, tensor in model_tensors(a, own_head=False).items():
        sizes[share_read(a, name)] += prod(tensor.shape)
    return sizes


class Workload:
    """A model's size, which is the same on every rank."""

    def __init__(self, network: Network) -> None:
        a = network.architecture
        sizes = _weights_by_share(a)
        weights = sum(share * size for share, size in sizes.items())  # that one token needs
        self._experts = {share: size / weights for share, size in sizes.items() if share < 1}
        bits = BITS[contents(network.blocks.layers[0]["qkv"].pieces[0]).code]
        sharing = 1 if network.links is None else network.links.world.size // network.stages
        self.kind = network.home.kind
        self.bits_read = weights * bits / sharing
        self._per_key = (
            2 * a.n_heads * a.head_dim / weights
        )  # a layer's multiplications, against the weights'
        self._windows = Counter(window or a.context for window in a.windows)

    def products(self, tokens: int, decoding: bool) -> float:
        """The cost of a pass's products. Further tokens bring in experts that the first did not need."""
        further = sum(size * (1 - share - (1 - share) ** tokens) for share, size in self._experts.items())
        return product_cost(self.kind, tokens, decoding) + further

    def attention(self, keys: float) -> float:
        """The cost of one query's attention to `keys`."""
        return self._per_key * sum(layers * min(keys, window) for window, layers in self._windows.items())


def draft_cost(model: Workload, draft: Workload, rows: int, keys: float) -> float:
    """Of a draft's decode step."""
    own = draft.products(rows, True) + rows * draft.attention(keys)
    return own * draft.bits_read / model.bits_read + (GPU_DRAFT_LATENCY if draft.kind == "cuda" else 0.0)


class Bargain:
    """The speeds that guesses would give one decode pass, of `rows` requests that hold `keys` on average."""

    def __init__(self, model: Workload, rows: int, keys: float) -> None:
        self.rows = rows
        self.keys = keys
        self._model = model
        self._attention = model.attention(keys)

    def best(self, chains: Chains, spent: float = 0.0) -> tuple[float, dict[int, int]]:
        """The best speed to be expected after `spent` on drafts, and how many guesses of each row give it."""
        offers = [
            (chance, row)
            for row, chain in chains.items()
            for chance in accumulate((guess.chance for guess in chain), mul)
        ]
        offers.sort(reverse=True)
        best = MARGIN[self._model.kind] * self._speed(0, 0.0, spent)
        taken = 0
        for count, hits in enumerate(accumulate(chance for chance, _ in offers), 1):
            if (speed := self._speed(count, hits, spent)) > best:
                best = speed
                taken = count
        return best, Counter(row for _, row in offers[:taken]) if taken else {}

    def worth_drafting(self, chains: Chains, hopes: dict[int, float], spent: float, cost: float) -> bool:
        """Whether a few more passes of a draft, of `cost` each, pay. `hopes` has their chances by row."""
        now, _ = self.best(chains, spent)
        for passes in (1, 2, 4):
            longer = {row: chains[row] + [Guess(0, hope)] * passes for row, hope in hopes.items()}
            if self.best(chains | longer, spent + passes * cost)[0] > now:
                return True
        return False

    def _speed(self, guesses: int, hits: float, spent: float = 0.0) -> float:
        cost = self._model.products(self.rows + guesses, not guesses)
        return (self.rows + hits) / (cost + self._attention * (self.rows + SCORING * guesses) + spent)
