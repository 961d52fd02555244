"""The state of PyTorch that decides how a call runs: straight to the kernel, or as a registered operator.

The dispatcher costs more than a small product. It is needed only while something records or transforms calls.
"""

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_compiling


def is_watched() -> bool:
    """Whether a compiler, a tracer, a mode or one of `torch.func`'s transforms has to see each operator."""
    return (
        is_compiling()  # first, so that Dynamo traces none of the rest
        or _len_torch_dispatch_stack() > 0
        or _are_functorch_transforms_active()
        or _is_tracing()
    )


def runs_directly(x: torch.Tensor) -> bool:
    """Whether a call on `x` may bypass the dispatcher."""
    return not (
        is_watched()
        or type(x) is not torch.Tensor
        or x.requires_grad
        or x.is_meta
        or _is_torch_function_mode_enabled()
        or _is_any_autocast_enabled()
        or forward_ad._current_level >= 0
    )


def is_recording() -> bool:
    """Whether a graph is being made, by `torch.compile`, `torch.export` or `torch.jit.trace`."""
    return is_compiling() or torch.jit.is_tracing()


def refuse_gradients(op: str, **tensors: torch.Tensor | None) -> None:
    """Raise if a derivative is wanted. A graph may be recorded all the same: its backward pass raises."""
    if forward_ad._current_level >= 0:  # PyTorch would take the derivative of an operator to be zero
        raise ValueError(f"{op}: forward-mode differentiation is on, but Octavo only infers")
    if torch.is_grad_enabled() and not is_recording():
        for name, tensor in tensors.items():
            if isinstance(tensor, torch.Tensor) and tensor.requires_grad:
                raise ValueError(
                    f"{op}: {name} needs a gradient, but Octavo only infers; use torch.no_grad()"
                )


def plain(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """`tensor` without its need of a gradient."""
    return tensor.detach() if tensor is not None and tensor.requires_grad else tensor


def autocast(x: torch.Tensor) -> torch.Tensor:
    """`x` as autocast hands it to a matrix product."""
    kind = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(kind) and x.is_floating_point() and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(kind))
    return x
