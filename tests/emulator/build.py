"""Compiling the product's .cu files with g++, against the emulator's ptx.cuh."""

import ctypes
import hashlib
import os
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from filelock import FileLock

from octavo.core.cache import directories
from octavo.core.cuda.compiler import sources
from octavo.core.records import leaves

HERE = Path(__file__).parent
COMMON = [
    "g++",
    "-std=c++17",
    "-shared",
    "-fPIC",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
    "-U_FORTIFY_SOURCE",
]
CHECKED = [
    "-O1",
    "-fsanitize=kernel-address",
    *(
        "--param",
        "asan-instrumentation-with-call-threshold=0",
        "--param",
        "asan-stack=0",
        "--param",
        "asan-globals=0",
    ),
    "-fno-tree-sra",  # or a 16-byte load becomes four, and its alignment goes unchecked
    "-Wno-unknown-pragmas",
]
C_TYPES = {
    int: "long long",
    float: "float",
    "uint8": "unsigned char*",
    "float32": "float*",
    "int32": "int*",
    "int64": "long long*",
}


class BuildError(Exception):
    pass


def _library(files, main, options):
    """A shared library from `files` (name -> text), cached on their contents."""
    digest = hashlib.sha256(repr((sorted(files.items()), main, options)).encode()).hexdigest()[:24]
    path = directories()[-1] / "emulator" / f"{digest}.so"
    path.parent.mkdir(exist_ok=True)
    with FileLock(path.with_suffix(".lock")):  # so that parallel workers build it once
        if not path.exists():
            _compile(files, main, options, path)
    return str(path)


def _compile(files, main, options, path):
    if shutil.which("g++") is None:
        raise BuildError("the CUDA emulator needs g++ 12 or later")
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text)
        command = [*COMMON, *options, main, "-o", "out.so"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise BuildError(done.stderr)
        os.replace(Path(folder, "out.so"), path)


@cache
def machine():
    files = {name: (HERE / name).read_text() for name in ("machine.h", "machine.cpp")}
    library = ctypes.CDLL(_library(files, "machine.cpp", ["-O2"]), ctypes.RTLD_GLOBAL)
    library.launch.restype = ctypes.c_char_p
    library.launch.argtypes = [
        ctypes.c_void_p,
        ctypes.c_char_p,
        *[ctypes.c_int] * 3,
        ctypes.c_void_p,
        *[ctypes.c_int] * 2,
    ]
    return library


def _entry(kernel):
    """The launch stub, which also holds the Python record and the C++ struct to the same layout."""
    slots = list(leaves(kernel.record))
    lines = [
        f'#include "{kernel.name}.cu"',
        "template <typename A> A argument_of(void (*)(A));",
        f"using Args = decltype(argument_of({kernel.name}));",
        f'static_assert(sizeof(Args) == {8 * len(slots)}, "the record and the struct differ in size");',
    ]
    for index, (name, kind) in enumerate(slots):
        same = f"offsetof(Args, {name}) == {8 * index}"
        same += f" && std::is_same_v<decltype(Args().{name}), {C_TYPES[kind]}>"
        lines.append(f'static_assert({same}, "the record and the struct differ at {name}");')
    lines.append(f'extern "C" const int argument_bytes = sizeof(Args), threads = {kernel.threads};')
    tables = [index for index, (name, _) in enumerate(slots) if name.endswith("addresses")]
    lines.append(f'extern "C" const int table_slot = {tables[0] if tables else -1};')
    start = "machine::start_early();" if kernel.starts_early else ""
    call = f"Args a; memcpy(&a, bytes, sizeof a); {start} {kernel.name}(a);"
    lines.append(
        f'extern "C" __attribute__((no_sanitize_address)) void entry(const void* bytes) {{ {call} }}'
    )
    return "\n".join(lines)


def build(kernel, arch, files=None):
    """The path of a library with `entry`. `files` replaces the kernel's sources."""
    own = {name: (HERE / name).read_text() for name in ("machine.h", "ptx.cuh")}
    files = {**(files or sources(kernel)), **own, "entry.cpp": _entry(kernel)}
    arch = (
        max(kernel.least_arch, 75) if arch >= kernel.least_arch else arch
    )  # one build serves every chip that can run it
    return _library(files, "entry.cpp", [*CHECKED, f"-D__CUDA_ARCH__={arch}0", *kernel.macros])
