"""Signals that ask a run to stop. They are deferred until the run has saved at its next checkpoint."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

# How long a loop may take to reach its next checkpoint. Slurm and Kubernetes kill 30 seconds after SIGTERM.
GRACE_SECONDS = 20
_SIGINTS_TO_STOP_AT_ONCE = 3  # not 2, since under torchrun one Ctrl-C arrives twice


class Stopped(SystemExit):
    """A run ends on a signal. As a `SystemExit`, it also ends the sweep that it is part of."""


class Signals:
    def __init__(self, on_giving_up: Callable[[], None]):
        """`on_giving_up` is called when the run stops without having reached a checkpoint."""
        self.caught: list[int] = []
        self._on_giving_up = on_giving_up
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
        if self._timer is None:
            if number == signal.SIGINT:  # not through `logging`, which this handler may have interrupted
                os.write(2, b"\nStopping at the next checkpoint. Press Ctrl-C twice more to stop at once.\n")
            self._timer = threading.Timer(GRACE_SECONDS, self._give_up, [number])
            self._timer.daemon = True
            self._timer.start()

    def _give_up(self, number: int) -> None:
        """The grace period is over. This runs in the timer's thread, so it signals again to stop the main one."""
        self._overdue = True
        os.kill(self._process, number)

    def reached_checkpoint(self) -> None:
        """Cancel the grace period's timer: saving may take as long as it needs."""
        if self._timer is not None:
            self._timer.cancel()

    def deliver(self) -> None:
        """Do what the deferred signals would have done. This returns if a launcher's own handlers choose to go on."""
        self._timer, self._overdue = None, False
        self.caught = self.caught or [signal.SIGTERM]  # if there is none, another rank caught it
        while self.caught:
            number = self.caught.pop(0)
            handler = self._earlier_handlers.get(number)
            if not callable(handler) or handler is signal.default_int_handler:
                raise Stopped(128 + number)
            handler(number, None)
