"""Where a run stands. It is part of every checkpoint."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Progress:
    done: int = 0  # in the loop's own unit, epochs or steps
    updates: int = 0  # calls of `optimizer.step`, the skipped ones included
    rows: int = 0  # of metrics.jsonl
    layer_rows: int = 0  # of layers.jsonl
    latest: dict[str, Any] = field(default_factory=dict)  # each logged number's last value
    best: dict[str, Any] | None = None  # the row with the best metric, whose weights are in best.pt
    is_at_best: bool = False  # the weights are still those that the best row measured
    judged_at: int = 0  # the value of `done` when the metric was last compared with the best
    stalled: int = 0  # evaluations in a row without a new best
    rungs: list[dict[str, Any]] = field(default_factory=list)  # the metric at each rung of successive halving

    @classmethod
    def of_checkpoint(cls, checkpoint: dict[str, Any]) -> "Progress":
        if "run" in checkpoint:
            return cls(**checkpoint["run"])
        old = checkpoint["progress"]  # the first release had only the trainer's own record
        latest = {name: value for name, value in (old["latest"] or {}).items() if name != "epoch"}
        return cls(
            done=old["epochs"],
            updates=old["updates"],
            rows=old["rows"],
            latest=latest,
            best=old["best"],
            judged_at=old["epochs"],
        )
