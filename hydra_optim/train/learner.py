"""The model with its optimizer, schedule and scaler: the arithmetic of one update."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from hydra_optim import environment
from hydra_optim.errors import ConfigError
from hydra_optim.optimizers.groups import parameters_in
from hydra_optim.schedules.plateau import PlateauScheduler
from hydra_optim.schedules.scheduler import Scheduler
from hydra_optim.train import devices, seeds
from hydra_optim.train.batches import ImageBatch
from hydra_optim.train.keys import Train
from hydra_optim.train.models import Scores, autocast, logits_of

if TYPE_CHECKING:
    from hydra_optim import Run


@dataclass
class UpdateReport:
    loss: float
    lr: float  # of a group that runs at `optimizer.lr`
    group_lrs: dict[str, float]
    grad_norm: float | None
    skipped: bool


class _AsyncCopy:
    """Numbers that are being copied to the CPU. Reading them waits for no work that was queued later."""

    def __init__(self, values: Tensor):
        self._values = values.to("cpu", non_blocking=values.is_cuda)
        self._copied = torch.cuda.current_stream().record_event() if values.is_cuda else None

    def read(self) -> list[float]:
        if self._copied is not None:
            self._copied.synchronize()
        return self._values.tolist()


class Learner:
    """An update is `backward`, `step` and `finish`. Only `finish` waits for the device, so it may be put off."""

    def __init__(self, run: "Run", train: Train, model: nn.Module, device: torch.device, per_epoch: int):
        """`model` is on `device`, and `run` has frozen it."""
        self.model, self._train, self._device = model, train, device
        self._wrapped = devices.wrap(model, train.strategy, device)
        self.optimizer, scheduler = run.build(
            self._wrapped,
            total_steps=per_epoch * train.epochs,
            steps_per_epoch=per_epoch,
            save_frozen=train.save_frozen,
        )
        self._scheduler: Any = scheduler
        if isinstance(scheduler, ReduceLROnPlateau):
            raise ConfigError("The trainer steps a schedule at every update. For plateaus, use schedule=plateau.")
        self._forward: Any = torch.compile(self._wrapped) if train.compile else self._wrapped
        self._scaler = _Scaler(device.type, enabled=train.precision == "fp16")
        run.keep(scaler=self._scaler)
        if self.optimizer.keeps_average:
            run.attach(averaged_model=self._averaged_weights)

    @property
    def can_finish_late(self) -> bool:
        """Whether `finish` may wait until after the next `backward`. Not with stages: `finish` starts those."""
        return not (isinstance(self._scheduler, Scheduler) and self._scheduler.has_stages)

    def set_training(self, training: bool) -> None:
        """A schedule-free optimizer has modes too, and puts other weights into the model for each."""
        self.model.train(training)
        if switch := getattr(self.optimizer, "train" if training else "eval", None):
            switch()

    def backward(self, batches: Iterator[ImageBatch], indices: range, samples: int, epoch: int) -> Tensor:
        """Accumulate the gradients of the epoch's batches `indices`, and return their mean loss.

        `samples` is the number of samples in those batches, over all ranks.
        """
        total = torch.zeros((), device=self._device)
        for index in indices:
            batch = next(batches)
            seeds.reseed(self._train.seed, "model", epoch, index, environment.rank(), device=self._device)
            with devices.accumulating(self._wrapped, more_to_come=index != indices[-1]):
                with autocast(self._train.precision, self._device):
                    logits = logits_of(self._forward(batch.images))
                losses = batch.losses(logits.float(), self._train.label_smoothing)
                loss = (losses * batch.weights).sum() / samples
                self._scaler.scale(loss * environment.world_size()).backward()  # ranks average their gradients
            total += loss.detach()
        return devices.sum_over_ranks(total)

    def step(self, loss: Tensor) -> None:
        self._scaler.step(self.optimizer)
        self._scaler.update()
        self.optimizer.zero_grad()
        self._skipped = _AsyncCopy(self.optimizer.skip_flag.reshape(1))
        norm = self.optimizer.grad_norm
        self._loss = _AsyncCopy(loss.reshape(1))
        self._norm = None if norm is None else _AsyncCopy(norm.reshape(1))

    def finish(self) -> UpdateReport:
        """Read what the last `step` measured, and advance the schedule unless it was skipped."""
        skipped = bool(self._skipped.read()[0])
        norm = None if self._norm is None or skipped else self._norm.read()[0]
        group_lrs = {group["name"]: float(group["lr"]) for group in self.optimizer.param_groups}
        update = UpdateReport(
            loss=self._loss.read()[0], lr=self._lr(), group_lrs=group_lrs, grad_norm=norm, skipped=skipped
        )
        if not skipped:
            self._scheduler.step()
        return update

    def _lr(self) -> float:
        if isinstance(self._scheduler, Scheduler):
            return float(self.optimizer.defaults["lr"] * self._scheduler.factor(self._scheduler.last_epoch))
        return float(self.optimizer.param_groups[0]["lr"])

    def report_to_plateau(self, scores: Scores) -> None:
        if isinstance(self._scheduler, PlateauScheduler):
            metric = scores.loss if self._scheduler.mode == "min" else scores.accuracy
            self._scheduler.step(metric=metric)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        with self.optimizer.averaged():
            devices.broadcast_buffers(self.model)
            yield

    def _averaged_weights(self) -> dict[str, Tensor]:
        """Without `train.save_frozen`, only those that the average can change."""
        trained = set(parameters_in(self.optimizer.param_groups))
        with self.optimizer.averaged():
            return {
                name: tensor.detach().clone()
                for name, tensor in self.model.state_dict(keep_vars=True).items()
                if self._train.save_frozen or tensor in trained or not isinstance(tensor, nn.Parameter)
            }


class _Scaler(torch.amp.GradScaler):
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict:  # a run that is resumed with fp16 may have had no scale before
            super().load_state_dict(state_dict)
