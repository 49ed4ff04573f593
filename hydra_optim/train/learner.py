"""The model with its optimizer, schedule and scaler: one update, one validation, and their state."""

import math
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from hydra_optim import api
from hydra_optim.errors import ConfigError, ConfigWarning, warn
from hydra_optim.optimizers.layout import local
from hydra_optim.schedules.options import Plateau
from hydra_optim.train import parallel, seeds
from hydra_optim.train.batches import Batch
from hydra_optim.train.job import Setup
from hydra_optim.train.machine import Ranks
from hydra_optim.train.models import logits_of

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class Update:
    loss: float  # this rank's share of the mean
    lr: float  # of a group that runs at `optimizer.lr`
    grad_norm: float | None
    skipped: bool


class Learner:
    def __init__(self, setup: Setup, model: nn.Module, device: torch.device, ranks: Ranks, per_epoch: int):
        """`model` is on `device`, and has the weights to start from."""
        self._train, self._device, self._ranks = setup.train, device, ranks
        self._schedule = setup.groups["schedule"].settings
        cfg = {group: node.config for group, node in setup.groups.items()}
        plan = api.plan(cfg, model)
        self.plan = plan.to_dict()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConfigWarning)  # planning has just given them
            api.freeze(cfg, model)
        self.model, self._wrapped = parallel.wrap(model, setup.train.strategy, device)
        self.optimizer, self.scheduler = api.build(
            cfg, self._wrapped, total_steps=per_epoch * setup.train.epochs, steps_per_epoch=per_epoch
        )
        if isinstance(self.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            raise ConfigError("The trainer steps a schedule at every update. For plateaus, use schedule=plateau.")
        self._forward: Any = torch.compile(self._wrapped) if setup.train.compile else self._wrapped
        self._scaler = torch.amp.GradScaler(device.type, enabled=setup.train.precision == "fp16")

    def _autocast(self) -> torch.autocast:
        dtype = _DTYPES[self._train.precision]
        enabled = dtype != torch.float32
        return torch.autocast(self._device.type, dtype if enabled else torch.bfloat16, enabled)

    def _losses(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        losses = cross_entropy(logits, batch.labels, reduction="none", label_smoothing=self._train.label_smoothing)
        if batch.mix == 1:
            return losses
        return batch.mix * losses + (1 - batch.mix) * self._losses(
            logits, batch._replace(labels=batch.mixed_labels, mix=1)
        )

    def update(self, batches: Iterator[Batch], indices: range, samples: int, epoch: int) -> Update:
        """One update from the epoch's batches `indices`, which hold `samples` samples over all ranks."""
        total = torch.zeros((), device=self._device)
        for index in indices:
            batch = next(batches)
            seeds.reseed(self._train.seed, "model", epoch, index, self._ranks.rank, device=self._device)
            with parallel.accumulating(self._wrapped, index != indices[-1]):
                with self._autocast():
                    logits = logits_of(self._forward(batch.images))
                loss = (self._losses(logits.float(), batch) * batch.weights).sum() / samples
                self._scaler.scale(loss * self._ranks.size).backward()  # ranks average their gradients
            total += loss.detach()
        lr = self._rate()
        self._scaler.step(self.optimizer)
        self._scaler.update()
        self.optimizer.zero_grad()
        norm, skipped = self.optimizer.grad_norm, self.optimizer.skipped
        if not skipped:
            self.scheduler.step()
        return Update(total.item(), lr, None if norm is None or skipped else norm.item(), skipped)

    def _rate(self) -> float:
        scheduler: Any = self.scheduler
        if self._schedule is None:
            return float(self.optimizer.param_groups[0]["lr"])
        return float(self.optimizer.defaults["lr"] * scheduler.factor(scheduler.last_epoch))

    @torch.no_grad()
    def validate(self, batches: Iterable[Batch]) -> tuple[float, float]:
        """The loss, without smoothing, and the accuracy."""
        parallel.agree_on_buffers(self.model)
        self.model.eval()
        sums = torch.zeros(3, dtype=torch.float64, device=self._device)
        for batch in batches:
            with self._autocast():
                logits = logits_of(self.model(batch.images)).float()
            losses, hits = (
                cross_entropy(logits, batch.labels, reduction="none"),
                logits.argmax(1) == batch.labels,
            )
            sums += (torch.stack([losses, hits, batch.weights]).double() * batch.weights).sum(1)
        self.model.train()
        loss, hits_in_all, count = self._ranks.total(*sums.tolist())
        loss, accuracy = loss / count, hits_in_all / count
        if isinstance(self._schedule, Plateau) and math.isfinite(loss):
            self.scheduler.step(metric=loss if self._schedule.mode == "min" else accuracy)  # type: ignore[call-arg]
        return loss, accuracy

    def is_finite(self) -> bool:
        broken = any(not local(parameter).isfinite().all() for parameter in self.model.parameters())
        return not self._ranks.total(broken)[0]

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": parallel.whole(self.model.state_dict()),
            "optimizer": parallel.whole(self.optimizer.state_dict()),
            "scheduler": self.scheduler.state_dict(),
            "scaler": self._scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any], changes: list[str]) -> None:
        """All but the model's weights, which are loaded before it is sharded. `changes` are the config's."""
        with warnings.catch_warnings():
            if changes:  # one warning that names the keys, in place of two that name their effects
                warn(f"The config differs from the checkpoint's, and wins: {'; '.join(changes)}.")
                warnings.simplefilter("ignore", ConfigWarning)
            self.optimizer.load_state_dict(state["optimizer"])
            self.scheduler.load_state_dict(state["scheduler"])
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
