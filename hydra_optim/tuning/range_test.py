"""The learning-rate range test: train briefly while the learning rate grows, and see where the loss falls."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hydra_optim import files
from hydra_optim.api import Builder, Config
from hydra_optim.config import checks
from hydra_optim.config.option import Settings
from hydra_optim.config.reader import Options
from hydra_optim.errors import ConfigError
from hydra_optim.tuning.loss_curve import read_curve, smooth
from hydra_optim.tuning.trial import Trial, cycle_batches, leaving_no_trace

_FEWEST_STEPS = 20  # fewer can't tell a fall of the loss from noise


@dataclass(repr=False)
class RangeTest:
    """What `find_lr` saw. Print it for the verdict."""

    suggestion: float | None  # for `optimizer.lr`; None where the curve supports none
    reason: str
    lrs: list[float]  # the value of `optimizer.lr` at each update
    losses: list[float]  # just before that update
    diverged: bool

    def __repr__(self) -> str:
        verdict = "No suggestion." if self.suggestion is None else f"Suggestion: optimizer.lr={self.suggestion:g}."
        return f"{verdict} {self.reason}"

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def plot(self, path: str | Path) -> None:
        """Draw the loss against the learning rate, as a PNG file."""
        if Path(path).suffix.lower() != ".png":
            raise ConfigError(f"The plot is a PNG file, so its name must end in .png, unlike {path}.")
        png = self._repr_png_()
        with files.atomically(Path(path)) as file:
            file.write(png)

    def _repr_png_(self) -> bytes:
        from hydra_optim.report.tuning_plots import draw_range_test

        return draw_range_test(self.lrs, self.losses, smooth(self.lrs, self.losses), self.suggestion)


def find_lr(
    cfg: Config,
    model: nn.Module,
    loss_fn: Callable[[Any], Tensor],
    batches: Iterable[Any],
    *,
    start_lr: float = 1e-7,
    end_lr: float = 10.0,
    steps: int = 100,
    accumulate: int = 1,
    scaler: torch.amp.GradScaler | None = None,
    example_inputs: Any = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> RangeTest:
    """Suggest `optimizer.lr`, from a short run in which it grows until the loss diverges.

    The run has the config's optimizer, grouping, clip and penalty, and keeps the ratios between the groups. It has no
    schedule and no stages. The model, the loader and the generators are put back, also after an error.

    Args:
        cfg: As for `build`.
        model: The model. If DDP or FSDP2 has wrapped it, every rank calls this.
        loss_fn: Takes a batch, runs the model, and gives the loss: a tensor of one element.
        batches: A list or a DataLoader, which starts again when it ends; or an iterator that lasts.
        start_lr: The first value of `optimizer.lr`.
        end_lr: The last one, unless the loss diverges first.
        steps: The updates from `start_lr` to `end_lr`.
        accumulate: The batches in one update.
        scaler: Your GradScaler, if `loss_fn` autocasts to fp16. A copy of it is used.
        example_inputs: As for `build`.
        batch_size: As for `build`.
        progress: Whether to show a progress bar.

    Returns:
        The `suggestion` (None if the curve supports none), its `reason`, and the curve as `lrs` and `losses`.
        `plot(path)` draws them.

    >>> import hydra_optim
    >>> model, x = nn.Linear(8, 1), torch.eye(8)
    >>> cfg = hydra_optim.compose(["optimizer=sgd", "optimizer.momentum=0"])
    >>> result = find_lr(cfg, model, lambda x: (model(x) - 5).square().mean(), [x], progress=False)
    >>> 0.05 < result.suggestion < 1
    True
    """
    lrs = _learning_rates(start_lr, end_lr, steps)
    accumulate = checks.checked("accumulate", accumulate, checks.whole(1))
    _check_arguments(model, loss_fn, batches)
    options = Options.read(cfg)
    if any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())):
        raise ConfigError("The model is on the meta device. find_lr needs its weights.")

    with leaving_no_trace(model, batches), torch.enable_grad():
        if not model.training:  # otherwise, layers that the user keeps in eval mode stay so
            model.train()
        builder = Builder(options, model, example_inputs, batch_size)
        # The suggestion is a value for the config, so it is relative to `optimizer.lr` before batch scaling.
        configured_lr = float(options.optimizer.lr)
        if configured_lr == 0:
            raise ConfigError("optimizer.lr=0 leaves no ratios between the groups. Set it to any other value.")
        with builder.trial_optimizer(model) as optimizer:
            trial = Trial(model, optimizer, loss_fn, cycle_batches(batches), accumulate, copy.deepcopy(scaler))
            losses, diverged = trial.run(lrs, configured_lr, progress)

    lrs = lrs[: len(losses)]
    reading = read_curve(lrs, losses, diverged)
    reason = reading.reason
    if reading.suggestion is not None and _has_absolute_lrs(options):
        factor = reading.suggestion / configured_lr
        reason += f" To keep the ratios, multiply the grouping's head_lr or its rules' lr by {factor:.3g} too."
    return RangeTest(reading.suggestion, reason, lrs, losses, diverged)


def _has_absolute_lrs(options: Options) -> bool:
    grouping = options.grouping
    return isinstance(grouping, Settings) and grouping.with_lr_times(2) != grouping


def _learning_rates(start_lr: float, end_lr: float, steps: int) -> list[float]:
    start_lr = checks.checked("start_lr", start_lr, checks.POSITIVE)
    end_lr = checks.checked("end_lr", end_lr, checks.number(start_lr, above=True, hint="It must be above start_lr."))
    steps = checks.checked("steps", steps, checks.whole(_FEWEST_STEPS, 100_000))
    return [start_lr * (end_lr / start_lr) ** (step / (steps - 1)) for step in range(steps)]


def _takes_one_argument(function: Any) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    return True


def _check_arguments(model: Any, loss_fn: Any, batches: Any) -> None:
    if not isinstance(model, nn.Module):
        raise ConfigError(f"find_lr needs the model, an nn.Module, but got a {type(model).__name__}.")
    is_torch_criterion = type(loss_fn).__module__ == nn.MSELoss.__module__
    if not _takes_one_argument(loss_fn) or is_torch_criterion:
        raise ConfigError(
            f"loss_fn is a {type(loss_fn).__name__}, but must take one batch and run the model, as in "
            "lambda batch: criterion(model(batch[0]), batch[1])."
        )
    if not isinstance(batches, Iterable) or isinstance(batches, Mapping | Tensor | str):
        raise ConfigError(f"batches is a {type(batches).__name__}, but must be a list of batches or a DataLoader.")
