"""Tensors that stand for something held in another form, such as a packed weight or a cache's keys."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

Shape = tuple[int, ...]


class Lazy(torch.Tensor):
    """Has a shape, a dtype and a device. Its elements are computed anew for each operation that reads them.

    A write would be lost, so it raises. A view is lazy too, so a write through that raises as well.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl
    compute: Callable[[], torch.Tensor]
    meaning: str

    def __new__(
        cls,
        meaning: str,
        compute: Callable[[], torch.Tensor],
        shape: Shape,
        dtype: torch.dtype,
        device: torch.device,
        **layout: Any,
    ) -> Self:
        """`meaning` names it in errors. `compute` gives a contiguous tensor, unless `layout` has strides."""
        lazy = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device, **layout)
        lazy.meaning = meaning
        lazy.compute = compute
        return lazy

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        parameters = function._schema.arguments
        given = {parameter.name: value for parameter, value in zip(parameters, args, strict=False)} | kwargs
        for parameter in parameters:
            if parameter.alias_info is not None and parameter.alias_info.is_write:
                for value in tree_leaves(given.get(parameter.name)):
                    if isinstance(value, Lazy):
                        value.refuse_write()
        if function.is_view and isinstance(args[0], Lazy):
            # Some, such as `reshape`, may copy. In inference mode they arrive here whole.
            parts = function.decompose(*args, **kwargs)
            return args[0].viewed(function, args[1:], kwargs) if parts is NotImplemented else parts
        args, kwargs = tree_map_only(Lazy, lambda lazy: lazy.compute(), (args, kwargs))
        return function(*args, **kwargs)

    def refuse_write(self) -> None:
        raise RuntimeError(f"{self.meaning} cannot be changed in place; clone it for a dense copy")

    def viewed(self, function: Any, args: Any, kwargs: Any) -> "Lazy | list[Lazy]":
        """The view, or the views, that an operator makes of this."""

        def part(index: int | None, outline: torch.Tensor) -> Lazy:
            def compute() -> torch.Tensor:
                views = function(self.compute(), *args, **kwargs)
                return views if index is None else views[index]

            with torch.inference_mode(self.is_inference()):  # a view must be of the same kind as its base
                return Lazy(
                    self.meaning, compute, outline.shape, outline.dtype, self.device, strides=outline.stride()
                )

        outline = torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device="meta")
        views = function(outline, *args, **kwargs)
        if isinstance(views, torch.Tensor):
            return part(None, views)
        return [part(index, view) for index, view in enumerate(views)]

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self.refuse_write()

    # These do not go through the dispatcher, and would look for memory that is not there.

    def data_ptr(self) -> int:
        raise RuntimeError(f"{self.meaning} has no dense memory; clone it for a dense copy")

    def numpy(self, *, force: bool = False) -> Any:
        array = self.compute().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.compute().tolist()

    def __dlpack__(self, **options: Any) -> Any:
        return self.compute().__dlpack__(**options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.compute().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.compute()

    def __repr__(self) -> str:
        return f"<{self.meaning}: {tuple(self.shape)}, {self.dtype}, on {self.device}>"


def computed(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, or its elements if it is lazy."""
    return tensor.compute() if isinstance(tensor, Lazy) else tensor
