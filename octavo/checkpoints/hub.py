"""Fetching a model's files from the Hugging Face hub."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from octavo.core.forking import LOADING

QUIET_SECONDS = 1.0  # files that are already cached take less, and show no bar


def download(op: str, name: str, files: Sequence[str]) -> Path:
    """The cache folder, holding those of `files` that the model has."""
    with LOADING:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import tqdm

    class LateBar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            self._due = time.monotonic() + QUIET_SECONDS
            super().__init__(*args, **{**options, "delay": QUIET_SECONDS, "leave": False})

        def display(self, *args: Any, **options: Any) -> bool:
            return time.monotonic() > self._due and super().display(*args, **options)

    try:
        return Path(snapshot_download(name, allow_patterns=list(files), tqdm_class=LateBar))
    except Exception as error:  # the hub's client raises its own types, and its transport's
        cause = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
        raise OSError(f"{op}: {name} is not a folder, and the hub did not give it: {cause}") from error
