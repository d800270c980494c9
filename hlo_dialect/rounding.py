"""Rounding integers."""


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def power_of_two_below(number: int) -> int:
    """The greatest that is not above it."""
    return 1 << (number.bit_length() - 1)
