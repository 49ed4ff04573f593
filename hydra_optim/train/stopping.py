"""Signals that ask a run to stop. They are only noted; the loop saves between two updates, then obeys."""

import signal
import sys
import threading
from typing import Any


class Stopped(SystemExit):
    """A run has saved and ends. As a `SystemExit`, it also ends the sweep that it is part of."""


class Signals:
    def __init__(self) -> None:
        self.caught: list[int] = []
        self._before: dict[int, Any] = {}

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            if sys.platform != "win32":  # submitit requeues a pre-empted job from its handler of one of these
                numbers += [n for n in (signal.SIGUSR1, signal.SIGUSR2) if callable(signal.getsignal(n))]
            self._before = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: Any) -> None:
        self.caught.append(number)
        if self.caught.count(signal.SIGINT) > 2:  # under torchrun, one Ctrl-C arrives twice
            raise KeyboardInterrupt

    def obey(self) -> None:
        """Do what the signals would have done. This returns if a launcher's own handlers choose to go on."""
        self.caught = self.caught or [signal.SIGTERM]  # it was another rank's
        while self.caught:
            number = self.caught.pop(0)
            handler = self._before.get(number)
            if not callable(handler) or handler is signal.default_int_handler:
                raise Stopped(128 + number)
            handler(number, None)
