"""Progress bars for the slow parts of loading."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from octavo.core.forking import LOADING

T = TypeVar("T")


def with_progress(items: Sequence[T], label: str, shown: bool, unit: str = "tensors") -> Iterable[T]:
    """A bar on stderr, if that is a terminal."""
    if not shown:
        return items
    with LOADING:
        from tqdm import tqdm

    return tqdm(items, desc=label, unit=f" {unit}", leave=False, disable=None)
