def cuda_device(op, index):
    raise ImportError("no CUDA")


def describe():
    return "not available"
