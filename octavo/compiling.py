"""`octavo compile`: build every CUDA kernel into the kernel cache, with no GPU, and report what each uses."""

from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

from octavo.core import checks
from octavo.core.cpu.count import get_num_threads
from octavo.core.cuda import compiler
from octavo.core.cuda.launch import SHARED_LIMITS, Kernel


def all_kernels(arch: int) -> list[Kernel]:
    folders = (import_module(f"octavo.{folder}.cuda") for folder in ("quant", "attention", "transformer"))
    return [kernel for folder in folders for kernel in folder.KERNELS if kernel.runs_on(arch)]


def build_all(arch: int) -> dict[Kernel, compiler.Binary]:
    kernels = all_kernels(arch)
    with ThreadPoolExecutor(get_num_threads()) as pool:
        return dict(zip(kernels, pool.map(lambda kernel: compiler.build(kernel, arch), kernels), strict=True))


def report(architectures: list[str]) -> None:
    known = {f"sm_{arch}": arch for arch in SHARED_LIMITS}
    for name in [checks.one_of("compile", "--arch", name, known) for name in architectures]:
        built = build_all(known[name])
        width = max(len(kernel.label) for kernel in built)
        print(f"{name:{width}}  registers  shared bytes  spilled bytes")
        for kernel, binary in built.items():
            usage = f"{binary.registers:9}  {kernel.shared_bytes:12}  {binary.spilled_bytes:13}"
            print(f"{kernel.label:{width}}  {usage}")
