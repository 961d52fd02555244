"""Writes docs/api.md from the docstrings of the promised names. `make api` runs it."""

import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from octavo.transformer.cache import StackCache

PUBLIC = (
    "octavo",
    "octavo.formats",
    "octavo.paddle",
    "octavo.parallel",
    "octavo.torch",
    "octavo.transformers",
)
CACHE = "new_cache()"  # stands for the class of its result, which has no public name
MADE_BY_FUNCTIONS = ("octavo.Model", "octavo.QuantizedWeight", CACHE)
WIDTH = 100
FIELD = re.compile(r"^([a-z_]+): ", re.MULTILINE)
INTRODUCTION = """# API reference

Every name that Octavo promises, from its docstring. The [other pages](../README.md#documentation) have
examples, and the [glossary](glossary.md) explains the terms. `make api` writes this page."""


def public_names() -> Iterator[tuple[str, object]]:
    """(name, value) for every promised function, class, method and property."""
    public = {
        f"{module}.{name}": getattr(found, name)
        for module in PUBLIC
        for found in [importlib.import_module(module)]
        for name in found.__all__
    }
    for name, value in {**public, CACHE: StackCache}.items():
        yield name, value
        ours = [kind for kind in getattr(value, "__mro__", ()) if kind.__module__.startswith("octavo")]
        for member in sorted(
            {key for kind in ours for key in vars(kind) if key == "__call__" or key[0] != "_"}
        ):
            yield f"{name}.{member}", getattr(value, member)


def signature(name: str, value: object) -> inspect.Signature | None:
    """Without annotations. None for what users do not call."""
    if not callable(value) or name in MADE_BY_FUNCTIONS:
        return None
    parameters = inspect.signature(value).parameters.values()
    return inspect.Signature([p.replace(annotation=p.empty) for p in parameters])


def module_of(name: str) -> str:
    return max((module for module in PUBLIC if name.startswith(f"{module}.")), key=len, default=CACHE)


def prose(value: object) -> str:
    """A docstring as Markdown. Outside backticks its signs are only signs, and fields become a list."""
    text = re.sub(r"(`[^`]*`)|[*<]", lambda found: found[1] or f"\\{found[0]}", inspect.getdoc(value) or "")
    return "\n\n".join(
        FIELD.sub(r"- `\1`: ", paragraph) if FIELD.match(paragraph) else paragraph
        for paragraph in text.split("\n\n")
    )


def entry(name: str, value: object) -> Iterator[str]:
    short = name.removeprefix(f"{module_of(name)}.")
    yield f"{'####' if '.' in short else '###'} `{short}`"
    if (called := signature(name, value)) is not None:
        call = short.rpartition(".")[2] + re.sub(r"^\(self(, )?", "(", str(called))
        lines = textwrap.fill(call, WIDTH, subsequent_indent="    ", break_on_hyphens=False)
        yield f"```text\n{lines}\n```"
    yield prose(value)


def page() -> str:
    # A field has no docstring of its own: its class describes it.
    described = [pair for pair in public_names() if callable(pair[1]) or isinstance(pair[1], property)]
    blocks = [INTRODUCTION]
    for module, group in groupby(described, key=lambda pair: module_of(pair[0])):
        names = list(group)
        if module == CACHE:
            blocks += ["## What `new_cache` returns", prose(names.pop(0)[1])]
        else:
            blocks += [f"## `{module}`", prose(importlib.import_module(module))]
        blocks += [block for name, value in names for block in entry(name, value)]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page())
