"""Divides the screen among the panes according to their size hints. It renders nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from textual.geometry import Region

MIN_PANE_SIZE = (12, 3)  # the columns and rows below which resizing cannot shrink a pane


class SizeHint(NamedTuple):
    """A pane's sizes along one axis.

    At `minimum` it is usable, at `preferred` it shows everything, and it has no use for more than
    `maximum`.
    """

    minimum: int
    preferred: int
    maximum: int


type SizeHints = tuple[SizeHint, SizeHint]  # width and height


class PaneSplit(NamedTuple):
    """A node of the pane tree: `first` is left of `second` (axis 0) or above it (axis 1).

    A string child names a pane. If space is short, `first` gets the fraction `ratio` of it, within
    the size hints. Space that neither child needs goes to `second`.
    """

    axis: int
    ratio: float
    first: PaneSplit | str
    second: PaneSplit | str
    # so that changes in the second's hints do not move the divider
    ignores_second_hints: bool = False


class PaneDivider(NamedTuple):
    """A placed split, whose first child got `first_size` columns or rows of `region`."""

    split: PaneSplit
    region: Region
    first_size: int

    @property
    def total_size(self) -> int:
        return self.region.size[self.split.axis]


def list_pane_names(node: PaneSplit | str) -> list[str]:
    return (
        [node]
        if isinstance(node, str)
        else list_pane_names(node.first) + list_pane_names(node.second)
    )


def _combine_size_hints(
    node: PaneSplit | str, axis: int, size_hints: Mapping[str, SizeHints]
) -> SizeHint:
    """Return the size hint of `node` along `axis`.

    The children's hints are summed along the axis of a split. Across it, their maximum is used.
    """
    if isinstance(node, str):
        return size_hints[node][axis]
    pairs = zip(
        _combine_size_hints(node.first, axis, size_hints),
        _combine_size_hints(node.second, axis, size_hints),
        strict=True,
    )
    return SizeHint(*(sum(pair) if node.axis == axis else max(pair) for pair in pairs))


def _compute_first_size(
    total_size: int, ratio: float, first_hint: SizeHint, second_hint: SizeHint
) -> int:
    """Return how much of `total_size` goes to the first of two panes.

    Both get their minimum, then their preferred size, then their maximum. At the first level that
    does not fit, `ratio` decides, between that level and the previous one.
    """
    granted = (0, 0)
    for requested in zip(first_hint, second_hint, strict=True):
        requested = max(requested[0], granted[0]), max(requested[1], granted[1])
        if sum(requested) > total_size:
            low, high = (
                max(granted[0], total_size - requested[1]),
                min(requested[0], total_size - granted[1]),
            )
            return min(max(round(total_size * ratio), low), high)
        granted = requested
    return granted[0]


def iter_placements(
    node: PaneSplit | str,
    region: Region,
    size_hints: Mapping[str, SizeHints],
    user_ratios: Mapping[PaneSplit, float],
) -> Iterator[tuple[str, Region] | PaneDivider]:
    """Yield the (name, region) of each pane under `node`, and each divider.

    `user_ratios` has the ratios that the user has set, which override `size_hints`.
    """
    if isinstance(node, str):
        yield node, region
        return
    total_size, min_size = region.size[node.axis], MIN_PANE_SIZE[node.axis]
    if node in user_ratios and total_size >= 2 * min_size:
        first_size = min(
            max(round(total_size * user_ratios[node]), min_size), total_size - min_size
        )
    else:
        second_hint = (
            SizeHint(min_size, total_size, total_size)
            if node.ignores_second_hints
            else _combine_size_hints(node.second, node.axis, size_hints)
        )
        first_size = _compute_first_size(
            total_size,
            node.ratio,
            _combine_size_hints(node.first, node.axis, size_hints),
            second_hint,
        )
    yield PaneDivider(node, region, first_size)
    first_region, second_region = (region.split_horizontal if node.axis else region.split_vertical)(
        first_size
    )
    yield from iter_placements(node.first, first_region, size_hints, user_ratios)
    yield from iter_placements(node.second, second_region, size_hints, user_ratios)
