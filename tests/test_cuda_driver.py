"""What Octavo and the mock assume of the CUDA driver's interface, against NVIDIA's own header."""

import ctypes
import inspect
import re
import subprocess
from pathlib import Path

import pytest

from octavo.core.cuda import driver, streams
from tests.emulator.api import Driver

CONSTANTS = {
    "CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION": driver.PROGRAMMATIC_STREAM_SERIALIZATION,
    "CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC": driver.KERNEL_NODE_PORT_PROGRAMMATIC,
    "CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC": driver.DEPENDENCY_TYPE_PROGRAMMATIC,
    "CU_STREAM_CAPTURE_MODE_RELAXED": driver.CAPTURE_MODE_RELAXED,
    "CU_STREAM_CAPTURE_STATUS_INVALIDATED": driver.CAPTURE_STATUS_INVALIDATED,
    "CU_USER_OBJECT_NO_DESTRUCTOR_SYNC": driver.USER_OBJECT_NO_DESTRUCTOR_SYNC,
    "CU_GRAPH_USER_OBJECT_MOVE": driver.GRAPH_USER_OBJECT_MOVE,
    "CUDA_ERROR_NOT_READY": streams.NOT_READY,
}
# The C name of each struct, and of the member at which each of its fields starts.
STRUCTS = {
    driver.Attribute: "CUlaunchAttribute id value",
    driver.Config: "CUlaunchConfig gridDimX blockDimX sharedMemBytes hStream attrs numAttrs",
    driver.KernelNode: "CUDA_KERNEL_NODE_PARAMS_v2 func gridDimX blockDimX sharedMemBytes kernelParams extra",
    driver.Edge: "CUgraphEdgeData from_port to_port type reserved",
}


@pytest.fixture(scope="module")
def header():
    found = pytest.importorskip("cuda.pathfinder").find_nvidia_header_directory("cudart")
    if found is None:
        pytest.skip("CUDA's headers are not installed")
    return Path(found, "cuda.h")


def test_constants_and_structs_are_the_headers(header):
    claims = [f"{name} == {value}" for name, value in CONSTANTS.items()]
    for struct, names in STRUCTS.items():
        name, *members = names.split()
        claims.append(f"sizeof({name}) == {ctypes.sizeof(struct)}")
        for member, (field, _) in zip(members, struct._fields_, strict=True):
            claims.append(f"offsetof({name}, {member}) == {getattr(struct, field).offset}")
    source = "\n".join(
        ["#include <cstddef>", f'#include "{header}"', *(f"static_assert({c});" for c in claims)]
    )
    command = ["g++", "-std=c++17", "-fsyntax-only", "-xc++", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_mocks_functions_are_the_drivers(header):
    """The oldest version of a function is declared only for the build of the driver itself."""
    command = ["g++", "-E", "-P", "-xc++", str(header)]
    declared = {}
    for options in (["-D__CUDA_API_VERSION_INTERNAL"], []):
        text = subprocess.check_output([*command, *options], text=True)
        declared |= dict(re.findall(r"CUresult\s+(cu\w+)\s*\(([^)]*)\)", text))
    called = set(re.findall(r"\bcu[A-Z]\w+", Path(driver.__file__).read_text())) - {"cuGetErrorName"}
    assert called == {name for name in vars(Driver) if name.startswith("cu")}
    for name in called:
        assert len(inspect.signature(getattr(Driver(), name)).parameters) == declared[name].count(",") + 1, (
            name
        )
