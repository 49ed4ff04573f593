"""The back end for any accelerator, and for shards: torch's multi-tensor kernels, on as many tensors as they take."""

import torch
from torch import Tensor

from hydra_optim.optimizers import batching, layout
from hydra_optim.optimizers.backends.torch_kernels import Batch, TorchKernels
from hydra_optim.optimizers.clip import gradients
from hydra_optim.optimizers.norms import norms, total_norm
from hydra_optim.optimizers.table import Entry, Table
from hydra_optim.torch_private import concatenate, foreach

# The fused kernels of other devices may take `grad_scale` and `found_inf` and ignore them, as those of MPS have.
DEVICES_THAT_UNSCALE = ("cpu", "cuda")


class MultiTensor(TorchKernels):
    def __init__(self, table: Table):
        super().__init__(table)
        devices = {entry.param.device for entry in table.started}
        self._kernels_unscale = all(device.type in DEVICES_THAT_UNSCALE for device in devices)
        all_fused = all(entry.fused for entry in table.started)
        on_accelerators = not any(map(layout.one_at_a_time, devices))
        # If every kernel reads the skip flag itself, the step needn't wait for the accelerator to learn it.
        self._kernels_skip = self._kernels_unscale and all_fused and on_accelerators

    def _gradient_norm(self, norm_type: float) -> Tensor:
        weights = (entry.weight if self.masters_loaded else entry.param for entry in self.active)
        return total_norm(gradients(weights), norm_type)

    def is_known_to_skip(self) -> bool:
        if self.skip is None or self._kernels_skip:
            return False
        if self.skip.item():
            return True
        self.skip = None
        return False

    def refresh_masters(self, entries: list[Entry]) -> None:
        params = [layout.local(entry.param) for entry in entries]
        masters = [layout.local(entry.weight) for entry in entries]
        for indices in batching.batches(params):
            current = concatenate(batching.pick(params, indices))
            with batching.as_one_vector(batching.pick(masters, indices)) as master:
                torch.where(master.to(current.dtype) == current, master, current, out=master)

    def update(self, average_share: float | Tensor | None) -> None:
        has_transforms = self.clip is not None or self.penalty is not None
        if has_transforms or not self._kernels_unscale:
            self.apply_pending()
        self._load_masters()
        self._count_steps()
        with_trust_ratio = []
        for batch in self.batches:
            if self._needs_trust_ratio(batch.group):
                with_trust_ratio.append(batch)
            else:
                self._run_sgd_or_adam(batch)
        if with_trust_ratio:
            self._run_lamb(with_trust_ratio)
        self.finish_update(average_share)

    def _run_lamb(self, batches: list[Batch]) -> None:
        directions_by_batch = []
        for batch in batches:
            # At a learning rate of -1, Adam's kernel adds its direction to what is there: the weight decay.
            directions_by_batch.append(list(foreach.mul(batch.weights, batch.group["weight_decay"])))
            self._run_adam(batch, directions_by_batch[-1], lr=-1.0)

        weights = [entry.weight for batch in batches for entry in batch.entries]
        directions = [direction for batch_directions in directions_by_batch for direction in batch_directions]
        weight_norms, direction_norms = norms(weights), norms(directions, sharded_like=weights)
        is_defined = (weight_norms > 0) & (direction_norms > 0)
        trust_ratios = torch.where(is_defined, weight_norms / direction_norms, 1.0)
        if self.skip is not None:
            trust_ratios = trust_ratios * (1 - self.skip.to(trust_ratios.device))
        batching.scale_each(directions, trust_ratios)

        for batch, batch_directions in zip(batches, directions_by_batch, strict=True):
            lr = batch.lr
            if isinstance(lr, Tensor):
                foreach.mul_(batch_directions, lr)
                lr = 1.0
            foreach.add_(batch.weights, batch_directions, alpha=-lr)
