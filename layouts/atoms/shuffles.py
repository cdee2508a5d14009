"""Planning, simulation and CUDA code generation of the warp shuffles for a conversion."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from layouts.atoms.conversion import LayoutConversion
from layouts.core.errors import LayoutError
from layouts.core.linear_layout import WARP_SIZE
from layouts.core.table import IntArray

MAX_REGISTER_COUNT = 1024
MAX_WARP_PLAN_COUNT = 32


class ShuffleStep(NamedTuple):
    """One step, in which each lane sends a register vector and reads one lane's vector.

    `send_masks` and `store_masks` map a vector index to the mask of the lanes that send that source
    vector, or that store what they read in that destination vector.
    """

    send_masks: Mapping[int, int]
    # the lane that each lane reads; None if every lane reads itself
    source_lanes: tuple[int, ...] | None
    store_masks: Mapping[int, int]


class WarpPlan(NamedTuple):
    """The shuffle steps that all of `warps` execute.

    `lane_count` is below 32 for a partial last warp.
    """

    warps: tuple[int, ...]
    lane_count: int
    steps: tuple[ShuffleStep, ...]


@dataclass(frozen=True)
class ShufflePlan:
    """The shuffles that implement a conversion, for every warp."""

    warp_plans: tuple[WarpPlan, ...]
    vector_length: int  # the number of adjacent registers that always move together
    register_counts: tuple[int, int]  # per thread, in the source and in the destination

    @property
    def shuffle_count(self) -> int:
        """The maximum number of cross-lane steps in any warp."""
        return max(
            sum(step.source_lanes is not None for step in warp_plan.steps)
            for warp_plan in self.warp_plans
        )

    def simulate_steps(self, source_values: IntArray, thread_count: int) -> IntArray:
        """Return the destination registers of `thread_count` threads, given `source_values`.

        Both are [thread, register] arrays. A register that is never written is -1.
        """
        padded_thread_count = -(-max(len(source_values), thread_count) // WARP_SIZE) * WARP_SIZE
        source = np.full((padded_thread_count, self.register_counts[0]), -1)
        source[: len(source_values)] = source_values
        destination = np.full((padded_thread_count, self.register_counts[1]), -1)
        source_vectors, destination_vectors = (
            registers.reshape(
                -1, WARP_SIZE, registers.shape[1] // self.vector_length, self.vector_length
            )
            for registers in (source, destination)
        )
        for warp_plan in self.warp_plans:
            warps = np.array(warp_plan.warps)[:, None]
            for step in warp_plan.steps:
                sent = np.full((len(warps), WARP_SIZE, self.vector_length), -1)
                for vector_index, mask in step.send_masks.items():
                    lanes = _list_lanes(mask)
                    sent[:, lanes] = source_vectors[warps, lanes, vector_index]
                received = sent if step.source_lanes is None else sent[:, step.source_lanes]
                for vector_index, mask in step.store_masks.items():
                    lanes = _list_lanes(mask)
                    destination_vectors[warps, lanes, vector_index] = received[:, lanes]
        return destination[:thread_count]


def _list_lanes(mask: int) -> list[int]:
    """Return the indices of the lanes that are set in `mask`."""
    return [lane for lane in range(WARP_SIZE) if mask >> lane & 1]


def plan_shuffles(conversion: LayoutConversion) -> ShufflePlan:
    """Plan the shuffles for a `conversion` in which no value leaves its warp.

    The plan is verified by simulating it on every element. Raise LayoutError if the conversion
    exceeds a limit or the warp size is not 32.
    """
    source_indices, destination_indices = conversion.source_indices, conversion.destination_indices
    if conversion.warp_size != WARP_SIZE:
        raise LayoutError(
            f"shuffle generation requires warps of {WARP_SIZE} lanes, not {conversion.warp_size}"
        )
    if max(source_indices.shape[1], destination_indices.shape[1]) > MAX_REGISTER_COUNT:
        raise LayoutError(
            f"shuffle generation is limited to {MAX_REGISTER_COUNT} values per thread"
        )
    vector_length = _find_vector_length(conversion.source_registers, source_indices.shape[1])
    source_threads, source_vectors = np.divmod(
        conversion.source_registers[:, ::vector_length] // vector_length,
        source_indices.shape[1] // vector_length,
    )
    thread_count = max(len(source_indices), len(destination_indices))
    warps_by_pattern: dict[tuple[int, bytes], list[int]] = {}
    source_pairs = np.stack([source_threads % WARP_SIZE, source_vectors], axis=-1)
    for warp, first_thread in enumerate(range(0, len(destination_indices), WARP_SIZE)):
        key = (
            min(thread_count - first_thread, WARP_SIZE),
            source_pairs[first_thread : first_thread + WARP_SIZE].tobytes(),
        )
        warps_by_pattern.setdefault(key, []).append(warp)
    if len(warps_by_pattern) > MAX_WARP_PLAN_COUNT:
        raise LayoutError(
            f"shuffle generation is limited to {MAX_WARP_PLAN_COUNT} distinct per-warp patterns"
        )
    warp_plans = (
        WarpPlan(
            tuple(warps),
            lane_count,
            tuple(_schedule_steps(source_pairs[warps[0] * WARP_SIZE :][:WARP_SIZE].tolist())),
        )
        for (lane_count, _), warps in warps_by_pattern.items()
    )
    plan = ShufflePlan(
        tuple(warp_plans), vector_length, (source_indices.shape[1], destination_indices.shape[1])
    )
    if not np.array_equal(
        plan.simulate_steps(source_indices, len(destination_indices)), destination_indices
    ):
        raise LayoutError(
            "internal error: the shuffle plan failed its simulation; please report it"
        )
    return plan


def _find_vector_length(source_registers: IntArray, register_count: int) -> int:
    """Return how many aligned, adjacent registers always move together: 4, 2 or 1.

    Four is enough to fill a 32-bit word even with 8-bit elements.
    """
    for vector_length in (4, 2):
        if not (register_count % vector_length or source_registers.shape[1] % vector_length):
            vectors = source_registers.reshape(-1, vector_length)
            if (np.diff(vectors) == 1).all() and not (vectors[:, 0] % vector_length).any():
                return vector_length
    return 1


def _schedule_steps(sources: Sequence[Sequence[Sequence[int]]]) -> Iterator[ShuffleStep]:
    """Yield the steps of one warp, where `sources[lane][vector]` is a source (lane, vector).

    The schedule is greedy. In each step, every lane reads its first pending vector whose source
    lane is not already sending a different one. Several lanes may read the same source.
    """
    pending: list[list[int]] = [[] for _ in sources]
    for vector_index in range(len(sources[0])):
        if any(lane_sources[vector_index][0] != lane for lane, lane_sources in enumerate(sources)):
            for lane_queue in pending:
                lane_queue.append(vector_index)
        else:
            sent_vectors = {
                lane: lane_sources[vector_index][1] for lane, lane_sources in enumerate(sources)
            }
            yield ShuffleStep(
                _build_lane_masks(sent_vectors),
                None,
                _build_lane_masks(dict.fromkeys(sent_vectors, vector_index)),
            )
    while any(pending):
        sent_vectors, stored_vectors, source_lanes = {}, {}, list(range(WARP_SIZE))
        for lane, pending_vectors in enumerate(pending):
            for vector_index in pending_vectors:
                source_lane, source_vector = sources[lane][vector_index]
                if sent_vectors.setdefault(source_lane, source_vector) == source_vector:
                    stored_vectors[lane], source_lanes[lane] = vector_index, source_lane
                    pending_vectors.remove(vector_index)
                    break
        is_local = source_lanes == list(range(WARP_SIZE))
        yield ShuffleStep(
            _build_lane_masks(sent_vectors),
            None if is_local else tuple(source_lanes),
            _build_lane_masks(stored_vectors),
        )


def _build_lane_masks(vector_by_lane: Mapping[int, int]) -> dict[int, int]:
    """Invert `vector_by_lane` into a mapping from vector index to lane mask."""
    masks = dict.fromkeys(sorted(vector_by_lane.values()), 0)
    for lane, vector_index in vector_by_lane.items():
        masks[vector_index] |= 1 << lane
    return masks


_CUDA_HELPERS = """\
template <class T> struct Run {{ T values[{run}]; }};

template <class T> __device__ Run<T> run_at(const T* values) {{
  Run<T> run;
  for (int i = 0; i < {run}; ++i) run.values[i] = values[i];
  return run;
}}

template <class T> __device__ void keep(T* values, Run<T> run) {{
  for (int i = 0; i < {run}; ++i) values[i] = run.values[i];
}}

template <class T> __device__ Run<T> shuffle(unsigned lanes, Run<T> run, int source) {{
  unsigned words[(sizeof run + 3) / 4] = {{}};
  memcpy(words, &run, sizeof run);
  for (unsigned& word : words) word = __shfl_sync(lanes, word, source);
  memcpy(&run, words, sizeof run);
  return run;
}}
"""


def generate_cuda_code(plan: ShufflePlan) -> str:
    """Return the CUDA source of a device function that executes `plan`.

    Every array index is a compile-time constant, so that the arrays stay in registers.
    """
    source_count, destination_count = plan.register_counts
    lines = [
        _CUDA_HELPERS.format(run=plan.vector_length),
        "// Every thread of a warp calls this together. `from` and `to` must not overlap.",
        "template <class T>",
        f"__device__ void convert(const T (&from)[{source_count}], T (&to)[{destination_count}], "
        f"int thread) {{",
        "  const int lane = thread % 32;",
    ]
    for warp_plan in plan.warp_plans:
        body = [
            line
            for step in warp_plan.steps
            for line in _generate_step_lines(step, warp_plan, plan.vector_length)
        ]
        if len(plan.warp_plans) > 1 or plan.warp_plans[0].lane_count < WARP_SIZE:
            condition = " || ".join(f"thread / 32 == {warp}" for warp in warp_plan.warps)
            body = [f"if ({condition}) {{", *(f"  {line}" for line in body), "}"]
        lines += (f"  {line}" for line in body)
    return "\n".join([*lines, "}"])


def _generate_step_lines(
    step: ShuffleStep, warp_plan: WarpPlan, vector_length: int
) -> Iterator[str]:
    """Yield the CUDA source lines of `step`."""
    active_mask = (1 << warp_plan.lane_count) - 1
    *conditional_sends, (default_vector, _) = step.send_masks.items()
    expression = "".join(
        f"{_format_lane_test(mask)} ? run_at(from + {vector_index * vector_length}) : "
        for vector_index, mask in conditional_sends
    )
    expression += f"run_at(from + {default_vector * vector_length})"
    if step.source_lanes is not None:
        expression = (
            f"shuffle({active_mask:#x}, {expression}, {_format_source_lane(step.source_lanes)})"
        )
    if list(step.store_masks.values()) == [active_mask]:
        yield f"keep(to + {next(iter(step.store_masks)) * vector_length}, {expression});"
        return
    yield f"{{ Run<T> got = {expression};"
    yield from (
        f"  if ({_format_lane_test(mask)}) keep(to + {vector_index * vector_length}, got);"
        for vector_index, mask in step.store_masks.items()
    )
    yield "}"


def _format_lane_test(mask: int) -> str:
    """Return a CUDA condition that is true if `lane` is set in `mask`."""
    return f"{mask:#010x}u >> lane & 1"


def _format_source_lane(source_lanes: Sequence[int]) -> str:
    """Return a CUDA expression in `lane` that evaluates to `source_lanes[lane]`.

    It uses shifts and masks if the mapping is affine over GF(2), and otherwise indexes a string
    literal.
    """
    bases = [source_lanes[1 << bit] ^ source_lanes[0] for bit in range(5)]

    affine_lanes = [source_lanes[0]]
    for basis in bases:
        affine_lanes += [lane ^ basis for lane in affine_lanes]
    if list(source_lanes) != affine_lanes:
        return '"' + "".join(f"\\{lane:o}" for lane in source_lanes) + '"[lane]'
    terms = []
    for shift in sorted(range(-4, 5), key=abs):
        if mask := sum(
            1 << bit
            for bit, basis in enumerate(bases)
            if bit + shift >= 0 and basis >> (bit + shift) & 1
        ):
            shift_text = f" << {shift}" if shift > 0 else f" >> {-shift}" if shift else ""
            terms.append(f"(lane & {mask}){shift_text}")
    return " ^ ".join(terms + ([str(source_lanes[0])] if source_lanes[0] or not terms else []))
