"""Which source files a CPU kernel depends on: its own, and those of Octavo that it imports, however remotely.

Imports are read from the source, so those inside functions count too. The CUDA back end is left out, since no
CPU kernel can call it.
"""

import ast
import hashlib
import os
import re
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
# Parsing only the import statements takes a tenth of the time. Lint forbids relative ones.
_IMPORT = re.compile(r"^ *(from octavo[\w.]* import (?:\([^)]*\)|.*)|import octavo.*)", re.MULTILINE)
_STARTED = time.time()


def _imported_modules(source: str) -> Iterator[str]:
    """Every name that may be an imported module: in `from a import b`, both `a` and `a.b`."""
    for statement in ast.parse("\n".join(_IMPORT.findall(source))).body:
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            yield str(statement.module)
            yield from (f"{statement.module}.{alias.name}" for alias in statement.names)


@cache
def _read(file: Path) -> tuple[bytes, list[Path]]:
    """A file's digest, and the files that it imports."""
    source = file.read_text("utf-8")
    digest = hashlib.sha256(source.encode()).digest()
    if _STARTED < file.stat().st_mtime <= time.time():
        digest = os.urandom(32)  # this process may be running the file as it was before, so it shares nothing
    imported: list[Path] = []
    for module in set(_imported_modules(source)):
        _, *names = module.split(".")
        if "cuda" not in names:
            stem = PACKAGE.joinpath(*names)
            imported += filter(os.path.isfile, [stem.with_suffix(".py"), stem / "__init__.py"])
    return digest, imported


def dependencies(file: Path) -> set[Path]:
    """`file` and all that it imports from Octavo, directly or not."""
    found = {file}
    waiting = [file]
    while waiting:
        _, imported = _read(waiting.pop())
        waiting += set(imported) - found
        found.update(imported)
    return found


@cache
def digest(file: Path) -> str:
    """Changes whenever a function or a constant that `file` can reach does, but not if the package moves."""
    parts = sorted(path.name.encode() + _read(path)[0] for path in dependencies(file))
    return hashlib.sha256(b"".join(parts)).hexdigest()
