"""What a repeated call costs the host, outside any graph."""

import torch

import octavo as ov
from bench.gpu.timing import Table, as_cupy, host_seconds, microseconds, normal


def measure() -> list[Table]:
    w, x = normal(512, 512), normal(1, 512)
    q, (k, v), held = normal(1, 1, 8, 64), normal(2, 1, 1, 2, 64), normal(2, 1, 2, 64, 64)
    weight = ov.quantize(w, 8, 64)
    products, steps = {"call": "`linear`"}, {"call": "decode `fused_attention`, which also appends"}
    for library, convert in {"CuPy arrays": as_cupy, "PyTorch tensors": lambda tensor: tensor}.items():
        our_x, *new = map(convert, (x, q, k, v))
        cache = ov.KVCache(1, 2, 64, 2048, device="cuda")
        products[library] = microseconds(host_seconds(lambda x=our_x: ov.linear(x, weight)))
        steps[library] = microseconds(host_seconds(lambda a=new, c=cache: ov.fused_attention(*a, cache=c)))
    functional, heads_first = torch.nn.functional, (q.transpose(1, 2), *held)
    products["PyTorch's own"] = microseconds(host_seconds(lambda: functional.linear(x, w)))
    steps["PyTorch's own"] = microseconds(
        host_seconds(lambda: functional.scaled_dot_product_attention(*heads_first, enable_gqa=True))
    )
    return [Table("Eager calls", "Microseconds of host time, the driver's included.", [products, steps])]
