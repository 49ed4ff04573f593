"""What `schedule=plateau` remembers of the metrics that it was given."""

import math
from dataclasses import dataclass

from hydra_optim.schedules.options import Plateau


@dataclass
class PlateauCounter:
    scale: float = 1.0  # the product of the drops so far
    best: float | None = None
    waited: int = 0
    cooling: int = 0

    def report(self, metric: float, s: Plateau) -> None:
        if self._improves(metric, s):
            self.best, self.waited = metric, 0
        else:
            self.waited += 1
        if self.cooling:
            self.cooling, self.waited = self.cooling - 1, 0
        if self.waited > s.patience:
            self.scale, self.cooling, self.waited = self.scale * s.factor, s.cooldown, 0

    def _improves(self, metric: float, s: Plateau) -> bool:
        if self.best is None:
            return math.isfinite(metric)
        gain = self.best - metric if s.mode == "min" else metric - self.best
        return gain > s.threshold * (abs(self.best) if s.threshold_mode == "rel" else 1)
