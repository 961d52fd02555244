"""From what a user calls a model to its files: a folder or a GGUF file, here or on the hub."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from octavo.checkpoints import hub
from octavo.core import checks

MANIFEST = "octavo.json"
INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    *TEMPLATE_FILES.values(),
)
# Where GPTQ's and AWQ's own tools kept their settings, before config.json had a place for them.
PACKING_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
SPLIT_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)


class Location(NamedTuple):
    """A model's folder. On the hub that is the cache of one commit, which fills as files are fetched."""

    folder: Path
    hub_name: str | None = None
    gguf: str | None = None  # the file in it that is the model, or its first split

    @property
    def commit(self) -> str | None:
        return None if self.hub_name is None else self.folder.name

    def fetch(self, op: str, files: Sequence[str]) -> None:
        if self.hub_name is not None:
            hub.download(op, self.hub_name, self.commit, files)

    def file_names(self) -> list[str]:
        if self.hub_name is not None:
            return hub.file_names(self.hub_name, self.folder)
        return [path.name for path in self.folder.iterdir()]


def locate(op: str, model: str | os.PathLike[str], revision: str | None = None) -> Location:
    """Find a model, and fetch its small files.

    On the hub it is "owner/repo", "owner/repo/file.gguf", or "owner/repo:Q4_K_M" for a file that ends so.
    """
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"{op}: the model must be a folder, a GGUF file or a name on the hub; got {model!r}")
    path = Path(model).expanduser()
    if path.exists():
        if revision is not None:
            raise ValueError(f"{op}: a revision is for a model on the hub, but {model} is on this machine")
        if path.is_dir():
            return _chosen(op, str(model), Location(path), None)
        return Location(path.parent, None, splits_of(path.name)[0])

    is_file = _is_gguf(path.name)
    is_name = isinstance(model, str) and not path.is_absolute() and not model.startswith((".", "~"))
    if not is_name or (is_file and len(path.parts) < 3):
        raise FileNotFoundError(f"{op}: {model} is not a {'file' if is_file else 'folder'}")
    if revision is not None:
        checks.instance(op, "revision", revision, str)
    if not is_file:
        name, _, ending = str(model).partition(":")
        folder = hub.download(op, name, revision, (*SMALL_FILES, *PACKING_FILES, MANIFEST, INDEX))
        return _chosen(op, name, Location(folder, name), ending or None)

    name = "/".join(path.parts[:2])
    splits = splits_of("/".join(path.parts[2:]))
    location = Location(hub.download(op, name, revision, splits), name, splits[0])
    if not (location.folder / splits[0]).exists():
        choices = ", ".join(_gguf_models(location.file_names())) or "none"
        raise FileNotFoundError(f"{op}: {name} has no {splits[0]}; its GGUF files are: {choices}")
    return location


def splits_of(name: str) -> list[str]:
    """The names of all the files of a GGUF model, from that of any one."""
    if (found := SPLIT_NAME.fullmatch(name)) is None or not int(found[3]):
        return [name]
    return [f"{found[1]}-{number:05}-of-{found[3]}{found[4]}" for number in range(1, int(found[3]) + 1)]


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def _gguf_models(names: list[str]) -> list[str]:
    """The first file of each. An "mmproj" is a model's part for images, and a hidden file is a system's."""
    skipped = re.compile(r"^\.|mmproj", re.IGNORECASE)
    return sorted({splits_of(n)[0] for n in names if _is_gguf(n) and not skipped.search(Path(n).name)})


def _chosen(op: str, name: str, location: Location, ending: str | None) -> Location:
    """The folder itself if it has safetensors, and otherwise its only GGUF model with this ending."""
    has_config = (location.folder / "config.json").is_file()
    has_weights = any((location.folder / file).exists() for file in (MANIFEST, INDEX, SINGLE))
    if ending is None and has_config and has_weights:
        return location
    names = location.file_names()
    models = _gguf_models(names)
    if ending is None and (not models or (has_config and SINGLE in names)):
        if not has_config:
            raise FileNotFoundError(f"{op}: {name} has no config.json, and no GGUF file")
        return location
    tail = rf"(^|[-._/]){re.escape(ending)}(-\d+-of-\d+)?\.gguf$" if ending else ""
    matches = [model for model in models if re.search(tail, model, re.IGNORECASE)]
    choices = ", ".join(f"{name}/{model}" for model in matches or models) or "none"
    if not matches:
        raise FileNotFoundError(f"{op}: {name} has no GGUF file for {ending}; the choices are: {choices}")
    if len(matches) > 1:
        raise ValueError(f"{op}: {name} has several GGUF models; choose one of: {choices}")
    return location._replace(gguf=matches[0])
