"""State of an mbarrier, which counts arrivals and transaction bytes in each phase."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from layouts.kernels.ptx.instructions import Instruction
from layouts.kernels.simulator.events import BarrierId, EventLog, MbarrierHistory

MBARRIER_BYTES = 8
MAX_MBARRIER_COUNT = (1 << 20) - 1  # for both the arrival count and the tx-count


@dataclass
class Mbarrier:
    """An initialized mbarrier object.

    A phase completes when `pending_count` and `tx_count` are both 0, and the next phase starts
    immediately.
    """

    barrier_id: BarrierId
    event_log: EventLog
    init_instruction: Instruction
    expected_count: int
    pending_count: int
    tx_count: int = 0  # negative while complete-tx is ahead of expect-tx
    phase: int = 0
    _expect_tx_bytes: int = 0  # the sum of the expect-tx operations in this phase
    _last_expect_tx: Instruction | None = None
    _last_arrive: Instruction | None = None
    _last_complete_tx: Instruction | None = None

    def get_history(self) -> MbarrierHistory:
        return MbarrierHistory(
            self.phase,
            self._expect_tx_bytes,
            self.init_instruction,
            self._last_expect_tx,
            self._last_arrive,
            self._last_complete_tx,
        )

    def update_tx_count(self, instruction: Instruction, expect_tx: int, complete_tx: int) -> None:
        """Add `expect_tx` bytes to the tx-count, and subtract `complete_tx` bytes."""
        self.tx_count += expect_tx - complete_tx
        self._expect_tx_bytes += expect_tx
        self._last_expect_tx = instruction if expect_tx else self._last_expect_tx
        self._last_complete_tx = instruction if complete_tx else self._last_complete_tx
        self._try_complete_phase()

    def record_arrivals(
        self, instruction: Instruction, arrival_count: int, *, is_drop: bool = False
    ) -> None:
        """Apply `arrival_count` arrivals, carrying any excess into the following phases.

        While the tx-count is nonzero, an excess makes `pending_count` negative instead. If
        `is_drop`, the arrivals also reduce `expected_count`.
        """
        self._last_arrive = instruction if arrival_count else self._last_arrive
        while arrival_count:
            can_complete = self.pending_count > 0 and not self.tx_count
            applied_count = (
                min(arrival_count, self.pending_count) if can_complete else arrival_count
            )
            self.pending_count -= applied_count
            arrival_count -= applied_count
            self.expected_count -= applied_count if is_drop else 0
            self._try_complete_phase()

    def find_overflowing_batch(self, batch_sizes: Iterable[int]) -> tuple[int, int] | None:
        """Find the first of `batch_sizes` whose arrivals exceed the pending count of a phase.

        Return its index and the phase's resulting arrival count, or None.
        """
        arrival_count = self.expected_count - self.pending_count
        for index, batch_size in enumerate(batch_sizes):
            arrival_count = (
                0 if arrival_count >= self.expected_count else arrival_count
            ) + batch_size
            if arrival_count > self.expected_count:
                return index, arrival_count
        return None

    def _try_complete_phase(self) -> None:
        if not self.pending_count and not self.tx_count:
            self.event_log.record_phase_completion(self.barrier_id, self.phase)
            self.phase += 1
            self.pending_count, self._expect_tx_bytes = self.expected_count, 0

    def is_phase_complete(self, phase: int, is_parity: bool) -> bool:
        """Return whether `phase`, a parity if `is_parity` and else a phase index, is complete."""
        return (self.phase ^ phase) & 1 == 1 if is_parity else self.phase > phase
