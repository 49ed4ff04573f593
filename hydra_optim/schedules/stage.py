"""When one parameter group trains. Importing this loads no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stage:
    """A group takes part in the updates from `start` up to, but not including, `stop`. All times count updates."""

    start: int = 0
    stop: int | None = None  # None for a group that trains to the end
    warmup: int = 0

    def trains_at(self, t: int) -> bool:
        return self.start <= t and (self.stop is None or t < self.stop)

    def factor(self, t: int) -> float:
        """What multiplies the schedule's factor after `t` updates."""
        if not self.trains_at(t):
            return 0.0
        elapsed = t - self.start
        return elapsed / self.warmup if elapsed < self.warmup else 1.0

    def changes(self) -> list[int]:
        """The times at which the group starts, ends its warm-up, and stops."""
        return [time for time in (self.start, self.start + self.warmup, self.stop) if time]


THROUGHOUT = Stage()
