"""Building kernels with NVRTC, which needs no driver and no GPU, through the disk cache."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from octavo.core import cache
from octavo.core.cuda.imports import import_nvrtc
from octavo.core.cuda.launch import Kernel

OPTIONS = ("--std=c++17", "--fmad=false", "--ptxas-options=-v")
_USAGE = (r"Used (\d+) registers", r"(\d+) bytes spill stores", r"(\d+) bytes stack frame")


class Binary(NamedTuple):
    """A built kernel. For a chip that NVRTC does not know, `cubin` is PTX, and the three counts are -1."""

    cubin: bytes
    registers: int
    spilled_bytes: int
    stack_bytes: int


def _include_folders(kernel: Kernel) -> list[Path]:
    return [cache.folder_path(folder) / "cuda" for folder in (kernel.folder, "core")]


def sources(kernel: Kernel) -> dict[str, str]:
    """The text of the kernel's file and of every header that it includes, by name."""
    texts: dict[str, str] = {}
    names = [f"{kernel.name}.cu"]
    while names:
        if (name := names.pop()) not in texts:
            folder = next(folder for folder in _include_folders(kernel) if (folder / name).exists())
            texts[name] = (folder / name).read_text("utf-8")
            names += re.findall(r'^#include "(.+)"', texts[name], re.MULTILINE)
    return texts


def build(kernel: Kernel, arch: int) -> Binary:
    nvrtc = import_nvrtc()
    digest = hashlib.sha256(repr((sources(kernel), OPTIONS)).encode()).hexdigest()
    name = f"{kernel.label}-{kernel.shared_bytes}"
    entry = cache.entry_name("cuda", name, (arch, nvrtc.getVersion()), sources=digest)
    with cache.reading(entry) as stored:
        if stored is None:
            cache.announce(entry)
            cubin, log = _compile(nvrtc, kernel, arch)
            usage = [max(map(int, re.findall(pattern, log)), default=-1) for pattern in _USAGE]
            stored = json.dumps(usage).encode() + b"\n" + cubin
            cache.write(entry, stored)
    header, _, cubin = stored.partition(b"\n")
    return Binary(cubin, *json.loads(header))


def _target(nvrtc: Any, kernel: Kernel, arch: int) -> str:
    """The chip itself or, if NVRTC does not know it, the newest PTX that the chip's driver can translate."""
    supported = nvrtc.getSupportedArchs()
    if arch in supported:
        return f"sm_{arch}"
    if arch < min(supported):
        version = ".".join(map(str, nvrtc.getVersion()))
        raise RuntimeError(f"NVRTC {version} cannot build for sm_{arch}, only from sm_{min(supported)} on")
    return f"compute_{max(known for known in supported if known < arch)}"


def _compile(nvrtc: Any, kernel: Kernel, arch: int) -> tuple[bytes, str]:
    target = _target(nvrtc, kernel, arch)
    folders = _include_folders(kernel)
    source = folders[0] / f"{kernel.name}.cu"
    options = [f"--gpu-architecture={target}", *OPTIONS, *kernel.macros, *(f"-I{path}" for path in folders)]
    program = nvrtc.createProgram(source.read_text("utf-8"), source.name, (), ())
    try:
        nvrtc.compileProgram(program, options)
        image = nvrtc.getCUBIN(program) if target.startswith("sm_") else nvrtc.getPTX(program)
        return image + b"\0", nvrtc.getProgramLog(program)  # CuPy drops the last byte, as a string's end
    except nvrtc.NVRTCError as error:
        raise RuntimeError(
            f"cannot build {kernel.label} for sm_{arch}:\n{nvrtc.getProgramLog(program)}"
        ) from error
    finally:
        nvrtc.destroyProgram(program)
