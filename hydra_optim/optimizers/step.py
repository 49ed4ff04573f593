"""One update, in order: unscale, clip, penalty, the algorithm, and masters back to the weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from hydra_optim.errors import ConfigError
from hydra_optim.optimizers import layout, masters
from hydra_optim.optimizers.clip import GlobalNorm, PerTensor, divide, gradients
from hydra_optim.optimizers.kernels import Batch, Kernel
from hydra_optim.optimizers.norms import total_norm
from hydra_optim.optimizers.scratch import Scratch

Edit = Callable[[list[Tensor]], Any]


class Step:
    """Runs `algorithm` on prepared gradients.

    Unscaling and global clipping only divide every gradient by one number, so they are carried along as a
    `divisor` that fused kernels apply for free. Whether to skip the update is carried as a tensor too, and
    read on the host only where that costs no wait or there is no other way.
    """

    def __init__(self, algorithm: torch.optim.Optimizer, clip: Edit | None, penalty: Edit | None, master_weights: bool):
        self.algorithm, self.master_weights = algorithm, master_weights
        self.global_clip = clip if isinstance(clip, GlobalNorm) else None
        self.clip = None if self.global_clip else clip
        self.penalty = penalty
        self.insists = False  # on fused kernels
        self.slots: dict[Tensor, masters.Slot] = {}
        self.grad_norm: Tensor | None = None
        self.skipped: Tensor | bool = False
        self._scratch = Scratch()

    @property
    def kernel(self) -> Kernel | None:
        return self.algorithm if isinstance(self.algorithm, Kernel) else None

    def settle(self, param: Tensor, master: Tensor | None, state_dtype: str | None) -> masters.Slot:
        """Start anew from a tensor that is new, has moved, or has had its state loaded.

        `state_dtype` is the dtype that its state was made for. While that holds, the state keeps its own dtypes.
        """
        slot = self.slots[param] = masters.make_slot(param, master, self.master_weights)
        if state := self.algorithm.state.get(param):
            weight, ours = param if slot.master is None else slot.master, self.kernel is not None
            masters.conform(state, weight, counter_follows=ours, cast=ours or state_dtype != str(slot.dtype))
        return slot

    def run(self, scale: Tensor | None, found_inf: Any) -> None:
        """`scale` and `found_inf` are a GradScaler's, or None."""
        self.grad_norm, self.skipped = None, False
        batches = list(self._batches())
        if not batches:
            return
        kernel = self.kernel
        edits = [edit for edit in (self.clip, self.penalty) if edit is not None]
        limit = kernel.defaults.get("max_grad_norm") if kernel else None  # LAMB's own clip
        # It can be told from the first norm only while nothing but a division comes between them.
        late_limit = limit if edits or (self.global_clip and self.global_clip.norm_type != 2) else None

        divisor, skip = scale, found_inf if isinstance(found_inf, Tensor) else None
        if self.global_clip or self.clip is not None or (limit and not late_limit):
            grads = [grad for batch in batches for grad in gradients(batch.params)]
            divisor, skip, self.grad_norm = self._measure(
                grads, divisor, skip, self.global_clip, None if late_limit else limit
            )
        divisor, skip = self._resolve(batches, divisor, skip)
        if self.skipped is True:
            return

        streams = kernel is not None and not late_limit and all(isinstance(edit, PerTensor) for edit in edits)
        try:
            for wave in [[batch] for batch in batches] if streams else [batches]:
                self._update(wave, divisor, skip, late_limit, alone=streams)
        finally:
            for batch in batches:
                for master in batch.weights if batch.mastered else ():
                    master.grad = None
        if kernel and self.skipped is not True:
            kernel.finish(self.skipped if isinstance(self.skipped, Tensor) else None)

    def _measure(
        self,
        grads: list[Tensor],
        scale: Tensor | None,
        skip: Tensor | None,
        clip: GlobalNorm | None,
        limit: float | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The divisor with the global clips in it, whether to skip, and the unscaled norm."""
        norm = total_norm(grads, clip.norm_type if clip else 2.0, self._scratch)
        factor = torch.ones_like(norm) if scale is None else scale.to(norm.device)
        norm = norm / factor
        excess = clip.excess(norm) if clip else torch.ones_like(norm)
        if limit:
            excess = torch.maximum(excess, norm / limit)
        divisor = (factor * excess).float()
        broken = ~(norm.isfinite() & divisor.isfinite())
        return divisor, (broken if skip is None else broken | skip.to(norm.device).bool()).float(), norm

    def _resolve(
        self, batches: list[Batch], divisor: Tensor | None, skip: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """Record whether this update is skipped, and drop what the host can see to have no effect."""
        hosted = [layout.one_at_a_time(batch.params[0].device) for batch in batches]
        on_host = all(hosted)
        if skip is not None and not any(hosted) and all(batch.fused for batch in batches):
            self.skipped = skip = skip.clamp(max=1)
            return divisor, skip
        self.skipped = skip is not None and bool(skip)
        return None if divisor is None or (on_host and divisor.item() == 1) else divisor, None

    def _update(
        self,
        wave: list[Batch],
        divisor: Tensor | None,
        skip: Tensor | None,
        limit: float | None,
        *,
        alone: bool,
    ) -> None:
        kernel = self.kernel
        for batch in wave:
            if batch.mastered:
                masters.take_in(batch, self._scratch, alone=alone)
        weights = [weight for batch in wave for weight in batch.weights]
        if divisor is not None and (kernel is None or self.clip is not None or self.penalty is not None):
            for batch in wave:
                divide(gradients(batch.weights), divisor)
            divisor = None
        if self.clip is not None:
            self.clip(weights)
        if self.penalty is not None and (penalised := [w for batch in wave for w in batch.penalised]):
            self.penalty(penalised)
        if limit:
            divisor, skip, norm = self._measure(gradients(weights), divisor, skip, None, limit)
            self.grad_norm = norm if self.grad_norm is None else self.grad_norm
            divisor, skip = self._resolve(wave, divisor, skip)
            if self.skipped is True:
                return

        if kernel is None:
            with self._working_view():
                self.algorithm.step()
        for batch in wave:
            if kernel is not None:
                kernel.update(batch, divisor, skip, self._scratch)
            if batch.mastered:
                masters.give_back(batch)

    def _batches(self) -> Iterator[Batch]:
        kernel, slots = self.kernel, self.slots
        for group in self.algorithm.param_groups:
            params = group["params"]
            fuse = kernel is not None and group["fused"] is not False
            batches: dict[Any, Batch] = {}
            for param, exempt in zip(params, group.get("param_exempt") or [False] * len(params), strict=True):
                if param.grad is None:
                    continue
                slot = slots.get(param)
                if slot is None or slot.signature != masters.signature(param):
                    slot = self._resettle(param, slot)
                self._mend_gradient(param, slot)
                mastered = slot.master is not None
                single = mastered and not slot.sharded and layout.one_at_a_time(param.device)
                kind = id(param) if single else (*slot.signature[:2], slot.fusable, slot.sharded)
                if (batch := batches.get(kind)) is None:
                    batch = batches[kind] = Batch(group, fuse and slot.fusable, mastered, slot.sharded)
                weight = param if slot.master is None else slot.master
                batch.params.append(param)
                batch.weights.append(weight)
                if not exempt:
                    batch.penalised.append(weight)
            yield from batches.values()

    def _resettle(self, param: Tensor, old: masters.Slot | None) -> masters.Slot:
        if param.is_meta:
            raise ConfigError("The optimizer's tensors are on the meta device. Build it after the model has weights.")
        slot = self.settle(param, old.master if old else None, str(old.dtype if old else param.dtype))
        if self.insists and not slot.fusable:
            del self.slots[param]
            raise ConfigError(refusal_to_fuse(param))
        return slot

    def _mend_gradient(self, param: Tensor, slot: masters.Slot) -> None:
        """Make the gradient dense, and lay it out as its tensor, as fused kernels assume."""
        grad: Any = param.grad
        if grad.is_sparse:
            if isinstance(self.algorithm, torch.optim.SparseAdam):
                return
            grad = param.grad = grad.to_dense()
        if slot.fusable and grad.stride() != slot.signature[2] and not layout.same_layout(grad, param):
            param.grad = torch.empty_like(param, requires_grad=False).copy_(grad)

    @contextmanager
    def _working_view(self) -> Iterator[None]:
        """Show the algorithm masters in place of half-precision tensors, and rates as numbers."""
        state, groups = self.algorithm.state, self.algorithm.param_groups
        stand_ins = {param: slot.master for param, slot in self.slots.items() if slot.master is not None}
        originals = [(group["params"], group["lr"]) for group in groups]
        for group in groups:
            group["lr"] = float(group["lr"]) if isinstance(group["lr"], Tensor) else group["lr"]
            group["params"] = [stand_ins.get(p, p) for p in group["params"]] if stand_ins else group["params"]
        state.update({master: state.pop(param) for param, master in stand_ins.items() if param in state})
        try:
            yield
        finally:
            state.update({param: state.pop(master) for param, master in stand_ins.items() if master in state})
            for group, (params, lr) in zip(groups, originals, strict=True):
                group["params"] = params
                if isinstance(lr, Tensor):
                    group["lr"] = lr


def refusal_to_fuse(param: Tensor) -> str:
    return (
        f"optimizer.fused=true, but torch has no fused kernel for a {param.dtype} tensor on {param.device} "
        f"with the strides {param.stride()}. Set optimizer.fused=null, which fuses where it can."
    )
