"""octavo.json, which marks a folder that Octavo saved."""

from pathlib import Path

from octavo.checkpoints.location import MANIFEST
from octavo.checkpoints.recipe import MANIFEST_VERSION, Recipe, recipe_in
from octavo.core import checks
from octavo.models.config import read_json


def read_manifest(folder: Path) -> tuple[Recipe | None, list[str]]:
    """How the folder was saved and the files of its weights; or nothing, if it is not ours."""
    if not (path := folder / MANIFEST).exists():
        return None, []
    op = str(path)
    manifest = read_json(path)
    if (version := checks.integer(op, "version", manifest.get("version"), 1)) > MANIFEST_VERSION:
        raise ValueError(
            f"{op}: format version {version} is newer than this Octavo's {MANIFEST_VERSION}; upgrade Octavo"
        )
    return recipe_in(op, manifest), checks.instance(op, "files", manifest.get("files"), list)
