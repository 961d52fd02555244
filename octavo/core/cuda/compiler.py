"""Building kernels with NVRTC, which needs no driver and no GPU, through the disk cache."""

import json
import re
from typing import Any, NamedTuple

from octavo.core import cache
from octavo.core.cuda.imports import import_nvrtc
from octavo.core.cuda.launch import Kernel

OPTIONS = ("--std=c++17", "--fmad=false", "--ptxas-options=-v")


class Binary(NamedTuple):
    cubin: bytes
    registers: int
    spilled_bytes: int
    stack_bytes: int


def build(kernel: Kernel, arch: int) -> Binary:
    nvrtc = import_nvrtc()
    entry = cache.entry_name("cuda", kernel.label, (arch, nvrtc.getVersion()))
    if (stored := cache.read(entry)) is None:
        cache.announce(entry)
        cubin, log = _compile(nvrtc, kernel, arch)
        usage = [
            max(map(int, re.findall(pattern, log)), default=-1)
            for pattern in (r"Used (\d+) registers", r"(\d+) bytes spill stores", r"(\d+) bytes stack frame")
        ]
        cache.write(entry, stored := json.dumps(usage).encode() + b"\n" + cubin)
    header, _, cubin = stored.partition(b"\n")
    return Binary(cubin, *json.loads(header))


def _compile(nvrtc: Any, kernel: Kernel, arch: int) -> tuple[bytes, str]:
    if arch not in (supported := nvrtc.getSupportedArchs()):
        version = ".".join(map(str, nvrtc.getVersion()))
        raise RuntimeError(
            f"NVRTC {version} cannot build for sm_{arch}, only for {', '.join(f'sm_{a}' for a in supported)}"
        )
    folders = [cache.folder_path(folder) / "cuda" for folder in (kernel.folder, "core")]
    source = folders[0] / f"{kernel.name}.cu"
    options = [
        f"--gpu-architecture=sm_{arch}",
        *OPTIONS,
        *kernel.macros,
        *(f"-I{folder}" for folder in folders),
    ]
    program = nvrtc.createProgram(source.read_text(), source.name, (), ())
    try:
        nvrtc.compileProgram(program, options)
        # CuPy drops the cubin's last byte, taking it for a string's terminator.
        return nvrtc.getCUBIN(program) + b"\0", nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError as error:
        raise RuntimeError(
            f"cannot build {kernel.label} for sm_{arch}:\n{nvrtc.getProgramLog(program)}"
        ) from error
    finally:
        nvrtc.destroyProgram(program)
