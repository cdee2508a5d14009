"""Cancellable background jobs, and the worker thread that runs them."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable


class JobCancelled(Exception):
    """Raised at a checkpoint of a job that has been cancelled or superseded."""


class Job:
    """A function to run on a JobThread.

    `stop_event` is set when it is cancelled or has finished.
    """

    def __init__(self, function: Callable[[Job], None]) -> None:
        self.function = function
        self.stop_event = threading.Event()

    def check_cancelled(self, delay: float = 0) -> None:
        """Wait up to `delay` seconds, and raise JobCancelled if the job has been cancelled.

        Waiting releases the GIL to the UI thread.
        """
        if self.stop_event.wait(delay):
            raise JobCancelled


class JobThread:
    """A daemon thread that runs jobs one at a time, and passes their exceptions to `on_failure`.

    Unlike Textual's workers it is not joined at exit, so a hung DSL call cannot delay quitting.
    """

    def __init__(self, on_failure: Callable[[Exception], None]) -> None:
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._latest_job: Job | None = None
        self._on_failure, self._is_shut_down = on_failure, False
        self._current_job: Job | None = None
        self._thread = threading.Thread(target=self._run_jobs, daemon=True)
        self._thread.start()

    @property
    def is_busy(self) -> bool:
        return self._latest_job is not None and not self._latest_job.stop_event.is_set()

    def replace_job(self, function: Callable[[Job], None] | None) -> None:
        """Cancel the latest job, and enqueue `function`. None stops the thread."""
        if self._latest_job:
            self._latest_job.stop_event.set()
        self.enqueue_job(function)

    def enqueue_job(self, function: Callable[[Job], None] | None) -> None:
        """Run `function` after the earlier jobs, without cancelling them. None stops the thread."""
        self._latest_job = function and Job(function)
        self._jobs.put(self._latest_job)

    def shut_down(self, timeout: float) -> None:
        """Cancel all jobs, and wait up to `timeout` seconds for the current one to clean up."""
        self._is_shut_down = True
        if self._current_job:
            self._current_job.stop_event.set()
        self._jobs.put(None)
        self._thread.join(timeout)

    def _run_jobs(self) -> None:
        while (job := self._jobs.get()) and not self._is_shut_down:
            self._current_job = job
            try:
                job.check_cancelled()
                job.function(job)
            except JobCancelled:
                pass
            except Exception as error:
                self._on_failure(error)
            job.stop_event.set()


class Throttle:
    """A rate limiter whose truth value is True at most once per `interval` seconds."""

    def __init__(self, interval: float) -> None:
        self._interval, self._next_time = interval, time.monotonic() + interval

    def __bool__(self) -> bool:
        is_due = time.monotonic() >= self._next_time
        if is_due:
            self._next_time = time.monotonic() + self._interval
        return is_due
