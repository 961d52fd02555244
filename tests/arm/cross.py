"""Compiles kernels for aarch64 on any machine, ten times as fast as an emulated Numba does. Nothing is run.

Numba compiles for the triple that llvmlite reports, and llvmlite has every back end of LLVM. So with another
triple, a kernel goes through all its usual passes and into the kernel cache. NUMBA_CPU_NAME names the chip.

Each line of input is a module, a kernel in it and a variant. Each line of output is that kernel's assembly as
JSON with --assembly, which needs an empty cache, and otherwise null.
"""

import importlib
import json
import sys

import llvmlite.binding as llvm

TRIPLE = "aarch64-unknown-linux-gnu"


def retarget():
    """This must come before Numba is imported."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.get_process_triple = lambda: TRIPLE
    llvm.Target.from_default_triple = lambda: llvm.Target.from_triple(TRIPLE)


def main():
    retarget()
    from octavo.core.cpu.jit import libraries

    for line in sys.stdin:
        module, name, variant = line.split()
        getattr(importlib.import_module(module), name)[int(variant)]
        library = list(libraries.values())[-1]
        print(json.dumps(library.get_asm_str() if "--assembly" in sys.argv else None), flush=True)


if __name__ == "__main__":
    main()
