"""Whole-number arithmetic on sizes, for the code that plans kernels."""


def ceil_div(size: int, unit: int) -> int:
    """How many pieces of `unit` it takes to cover `size`."""
    return -(-size // unit)


def round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit
