"""What an app has told `hydra_optim.main`, and what its command line asks."""

from dataclasses import dataclass

from hydra_optim.errors import ConfigError

# No logged number may have one of these names: they are keys of result.json, or of a row (`version` and `kind`).
RESERVED_NAMES = frozenset(
    {
        *("status", "reason", "metric", "mode", "tie_break", "seed_key", "measures", "command", "overrides"),
        *("arguments", "choices", "config", "interpolations", "ignored_keys", "data", "data_keys", "resumed_from"),
        *("epochs", "updates", "best_epoch", "share_done", "rungs", "threads", "shared", "version", "kind"),
    }
)


@dataclass(frozen=True)
class App:
    """The arguments of `hydra_optim.main`."""

    config_name: str | None
    metric: str
    mode: str
    seed_key: str | None
    tie_break: str | None
    ignored_keys: tuple[str, ...]
    resume_key: str | None

    def __post_init__(self) -> None:
        if self.mode not in ("min", "max"):
            raise ConfigError(f"mode={self.mode!r} must be 'min', as for a loss, or 'max', as for a score.")
        if not isinstance(self.metric, str) or self.metric in {*RESERVED_NAMES, "", "epoch", "update"}:
            raise ConfigError(f"metric={self.metric!r} must be the name of a number that you log, such as 'val_loss'.")

    def gain(self, value: float, over: float) -> float:
        """How much better the metric's `value` is than `over`. It is negative if `value` is worse."""
        return over - value if self.mode == "min" else value - over

    def sort_key(self, value: float) -> float:
        """Sorts the metric's values with the best first."""
        return -self.gain(value, over=0)


@dataclass(frozen=True)
class Flags:
    """Our own flags on the command line, the words that start the program, and a digest of its source."""

    program: tuple[str, ...]
    code: str
    explain: bool
    resume: bool
    keep_checkpoints: int | None
