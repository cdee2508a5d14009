"""The number of blocks that a GPU runs concurrently."""

from typing import NamedTuple


class Wave(NamedTuple):
    """The number of blocks that run concurrently, and a phrase that says how it was found."""

    block_count: int
    explanation: str


def get_assumed_wave(reason: str = "no GPU was queried") -> Wave:
    """Return the wave of an H100, with `reason` to explain why it is assumed."""
    return Wave(132, f"an H100's SM count, since {reason}; override with blocks=")
