"""Signals that ask a run to stop. They are deferred until the run has saved at its next checkpoint."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

# How long a loop may take to reach its next checkpoint. Docker and Kubernetes usually kill soon after.
GRACE_SECONDS = 20
_SECONDS_TO_REQUEUE = 20  # of submitit's notice, which are left for its own handler
_SIGINTS_TO_STOP_AT_ONCE = 3  # not 2, since under torchrun one Ctrl-C arrives twice


class Stopped(SystemExit):
    """A run ends on a signal. As a `SystemExit`, it also ends the sweep that it is part of."""


class Signals:
    def __init__(self, on_giving_up: Callable[[], None], notice_seconds: float):
        """`on_giving_up` is called when the run stops without having reached a checkpoint.

        `notice_seconds` is how long before a job's time runs out submitit's signal comes.
        """
        self.caught: list[int] = []
        self._on_giving_up, self._notice_seconds = on_giving_up, notice_seconds
        self._earlier_handlers: dict[int, Any] = {}
        self._process = os.getpid()
        self._timer: threading.Timer | None = None
        self._overdue = False

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            if sys.platform != "win32":  # submitit requeues a pre-empted job from its handler of one of these
                numbers += [n for n in (signal.SIGUSR1, signal.SIGUSR2) if callable(signal.getsignal(n))]
            self._earlier_handlers = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        self.reached_checkpoint()
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler)

    def _handle(self, number: int, frame: Any) -> None:
        if os.getpid() != self._process:  # a forked worker has inherited this handler, and has nothing to save
            signal.signal(number, self._earlier_handlers[number])
            signal.raise_signal(number)
            return
        if self._overdue:
            self._on_giving_up()
            self.deliver()
            return
        self.caught.append(number)
        if self.caught.count(signal.SIGINT) >= _SIGINTS_TO_STOP_AT_ONCE:
            raise KeyboardInterrupt
        if sys.platform != "win32" and signal.SIGCHLD not in self._earlier_handlers:
            # The signal may have ended a loader's workers too, and torch would raise that before the run has saved.
            self._earlier_handlers[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, lambda *_: None)
        if self.caught == [signal.SIGINT]:  # not through `logging`, which this handler may have interrupted
            os.write(2, b"\nStopping at the next checkpoint. Press Ctrl-C twice more to stop at once.\n")
        seconds = self._grace_seconds(number)
        if self._timer is None and seconds is not None:
            self._timer = threading.Timer(seconds, self._give_up, [number])
            self._timer.daemon = True
            self._timer.start()

    def _grace_seconds(self, number: int) -> float | None:
        """How long to work on towards the next checkpoint. None is for as long as the process lives."""
        if number == signal.SIGINT:
            return GRACE_SECONDS
        if number == signal.SIGTERM:  # Slurm kills the job itself, after a time that only it knows
            return None if "SLURM_JOB_ID" in os.environ else GRACE_SECONDS
        return max(self._notice_seconds - _SECONDS_TO_REQUEUE, self._notice_seconds / 2)

    def _give_up(self, number: int) -> None:
        """The grace period is over. This runs in the timer's thread, so it signals again to stop the main one."""
        self._overdue = True
        if sys.platform == "win32":  # where os.kill would end the process without calling a handler
            signal.raise_signal(number)
        else:
            os.kill(self._process, number)

    def reached_checkpoint(self) -> None:
        """Cancel the grace period's timer: saving may take as long as it needs."""
        if self._timer is not None:
            self._timer.cancel()

    def deliver(self) -> None:
        """Do what the deferred signals would have done. This returns if a launcher's own handlers choose to go on."""
        self.reached_checkpoint()
        self._timer, self._overdue = None, False
        self.caught = self.caught or [signal.SIGTERM]  # if there is none, another rank caught it
        while self.caught:
            number = self.caught.pop(0)
            handler = self._earlier_handlers.get(number)
            if not callable(handler) or handler is signal.default_int_handler:
                raise Stopped(128 + number)
            handler(number, None)
