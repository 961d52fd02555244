"""Fetching a model's files from the Hugging Face hub."""

import glob
import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from octavo.core.forking import LOADING

QUIET_SECONDS = 1.0  # files that are already cached take less, and show no bar


def download(op: str, name: str, revision: str | None, files: Sequence[str]) -> Path:
    """The cache folder, holding those of `files` that the model has. It is named after its commit."""
    with LOADING:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import tqdm

    class LateBar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            self._due = time.monotonic() + QUIET_SECONDS
            super().__init__(*args, **{**options, "delay": QUIET_SECONDS, "leave": False})

        def display(self, *args: Any, **options: Any) -> bool:
            return time.monotonic() > self._due and super().display(*args, **options)

    def is_news(record: logging.LogRecord) -> bool:  # a repository of GGUF files has no small ones
        return not record.getMessage().startswith("No files matched")

    log = logging.getLogger(snapshot_download.__module__)
    log.addFilter(is_news)
    patterns = list(map(glob.escape, files))
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=LateBar))
    except Exception as error:  # the hub's client raises its own types, and its transport's
        cause = " ".join(str(error).split()) or type(error).__name__
        raise OSError(f"{op}: {name} is not a folder, and the hub did not give it: {cause}") from error
    finally:
        log.removeFilter(is_news)


def file_names(name: str, folder: Path) -> list[str]:
    """Those of the commit that `download` put in `folder`; or, without the hub, those that are cached."""
    with LOADING:
        from huggingface_hub import HfApi

    try:
        return [file.rfilename for file in HfApi().model_info(name, revision=folder.name).siblings or ()]
    except Exception:  # as above. If the hub is really needed, the next download says what is wrong
        return [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
