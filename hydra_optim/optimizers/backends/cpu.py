"""The back end for the CPU. It finishes a few parameters at a time, while they are in cache."""

from typing import Any

import torch
from torch import Tensor

from hydra_optim.optimizers import clip, layout, multi_tensor
from hydra_optim.optimizers.algorithms.base import BuiltIn
from hydra_optim.optimizers.backends.base import (
    Backend,
    Gradients,
    NormLimits,
    batches_of,
    count_steps,
    divide_unless_fused,
)
from hydra_optim.optimizers.backends.tiles import norm_after_transforms, update_in_tiles
from hydra_optim.optimizers.batch import Batch, GradientScaling, Scratch, ScratchViews
from hydra_optim.optimizers.norms import cached_cpu_norm, cpu_norm
from hydra_optim.optimizers.table import ParameterTable, TableEntry, with_masters
from hydra_optim.torch_private import foreach

# In elements. Work of several passes is done on batches up to this size, and on tiles of larger parameters.
_FITS_CACHE = 1 << 19


class _Stretch(Batch):
    """A stretch of one large parameter, which then stays in cache over all passes."""

    def __init__(self, entry: TableEntry, stretch: slice):
        super().__init__([entry])
        self._stretch = stretch
        self.params, self.weights = [self._cut(entry.param)], [self._cut(entry.weight)]

    def _cut(self, tensor: Any) -> Tensor:
        vector: Any = layout.flat(tensor.detach())
        return vector[self._stretch]

    def raw_gradients(self) -> list[Tensor]:
        return [self._cut(self.entries[0].param.grad)]

    def gradients(self) -> list[Tensor]:
        return clip.gradients(self.weights) if self.has_masters else self.raw_gradients()

    def state(self, key: str) -> list[Tensor]:
        value = self.entries[0].state[key]
        return [value if key == "step" else self._cut(value)]


class Cpu(Backend):
    def __init__(self, table: ParameterTable):
        super().__init__(table)
        self._is_plain = table.settings.state_format.is_plain
        self._for_masters = Scratch(max((entry.weight.nbytes for entry in with_masters(table.started)), default=0))
        self._for_algorithm = Scratch(max((entry.weight.nbytes for entry in table.started), default=0))
        self._singles = {entry: Batch([entry]) for entry in with_masters(table.started)}
        # The batches, each with its tiles, last for as long as the same entries have gradients.
        self._batched: list[TableEntry] = []
        self._tiles_of: dict[Batch, list[Batch]] = {}

    def collect(self, scaling: GradientScaling) -> Gradients:
        gradients = super().collect(scaling)
        if gradients.active != self._batched:
            self._batched = gradients.active
            batches = [small for batch in batches_of(gradients.active) for small in self._split(batch)]
            self._tiles_of = {batch: self._cut_into_tiles(batch) for batch in batches}
            self._for_masters.forget_batches()
            self._for_algorithm.forget_batches()
        return gradients

    def _split(self, batch: Batch) -> list[Batch]:
        if _takes_one_pass(batch):
            return [batch]
        largest = _FITS_CACHE
        if batch.has_masters:
            largest = min(largest, self._for_masters.size_in_bytes // torch.float32.itemsize)
        pieces = multi_tensor.batches(batch.params, largest=largest)
        return [Batch([batch.entries[index] for index in indices]) for indices in pieces]

    def _cut_into_tiles(self, batch: Batch) -> list[Batch]:
        entry, size = batch.entries[0], batch.params[0].numel()
        if size <= _FITS_CACHE or _takes_one_pass(batch):
            return [batch]
        if not (self.table.algorithm.runs_on_back_ends and layout.is_dense(entry.param)):
            return [batch]
        return [_Stretch(entry, slice(start, start + _FITS_CACHE)) for start in range(0, size, _FITS_CACHE)]

    def limit_global_norm(self, gradients: Gradients, limits: NormLimits) -> Tensor:
        if gradients.transforms:
            if not self._is_plain and not gradients.has_users_transform:
                return gradients.limit(norm_after_transforms(self, gradients, limits.norm_type), limits)
            self.apply_pending(gradients)
        order, found = limits.norm_type, []
        for batch, tiles in reversed(self._tiles_of.items()):  # the update starts with what is then still in cache
            if batch.has_masters and not gradients.are_in_masters:
                for tile in reversed(tiles):
                    vector = self._gradients_in_fp32(tile).vector
                    found.append(cached_cpu_norm(vector) if order == 2 else cpu_norm(vector, order))
                continue
            for gradient in reversed(clip.gradients(entry.weight for entry in batch.entries)):
                found.append(cpu_norm(gradient.coalesce().values() if gradient.is_sparse else gradient, order))
        norm = torch.linalg.vector_norm(torch.tensor(found or [0], dtype=torch.float64, device="cpu"), order)
        return gradients.limit(norm, limits)

    def _gradients_in_fp32(self, batch: Batch) -> ScratchViews:
        scratch = self._for_masters.like(batch, torch.float32)
        foreach.copy_(scratch.views, batch.raw_gradients())
        return scratch

    def is_known_to_skip(self, gradients: Gradients) -> bool:
        if gradients.divisor is not None and gradients.divisor.item() == 1:
            gradients.divisor = None  # without one, the kernel needn't write the gradients back
        return gradients.wait_for_skip()

    def refresh_masters(self, entries: list[TableEntry]) -> None:
        for entry in entries:
            self._refresh_batch(self._singles[entry])

    def _refresh_batch(self, batch: Batch) -> None:
        """Where a weight differs from its rounded master, the user has written to it: copy it into the master."""
        rounded = self._for_masters.like(batch, batch.params[0].dtype)
        if not len(rounded.vector):
            return
        foreach.copy_(rounded.views, batch.weights)
        # XOR the same scratch memory with the weights, which leaves zeros where they agree. This is several times as
        # fast as `torch.equal`, which isn't vectorised.
        for bits, param in zip(self._for_masters.like(batch, torch.int16).views, batch.params, strict=True):
            bits.bitwise_xor_(param.view(torch.int16))
        if rounded.vector.view(torch.uint8).max().item():
            for master, param in zip(batch.weights, batch.params, strict=True):
                torch.where(master.to(param.dtype) == param, master, param, out=master)

    def update(self, algorithm: BuiltIn, gradients: Gradients, average_share: float | Tensor | None) -> None:
        if gradients.has_users_transform:
            self.apply_pending(gradients)
        count_steps(self.table, gradients)
        if self._is_plain:
            self._update_in_place(algorithm, gradients)
        else:
            update_in_tiles(self, algorithm, gradients)
        self.move_averages(gradients, average_share)

    def _update_in_place(self, algorithm: BuiltIn, gradients: Gradients) -> None:
        scaling = GradientScaling(gradients.divisor, gradients.skip)
        can_use_tiles = algorithm.is_elementwise and not gradients.transforms and not gradients.are_in_masters
        for batch, tiles in self._tiles_of.items():
            for part in tiles if can_use_tiles else (batch,):
                if part.has_masters and not gradients.are_in_masters:
                    self._update_through_scratch(algorithm, part, gradients, scaling)
                else:
                    self._update_batch(algorithm, part, gradients, scaling)

    def _update_through_scratch(
        self, algorithm: BuiltIn, batch: Batch, gradients: Gradients, scaling: GradientScaling
    ) -> None:
        self._refresh_batch(batch)
        for master, gradient in zip(batch.weights, self._gradients_in_fp32(batch).views, strict=True):
            master.grad = gradient
        try:
            self._update_batch(algorithm, batch, gradients, scaling)
        finally:
            for master in batch.weights:
                master.grad = None

    def _update_batch(self, algorithm: BuiltIn, batch: Batch, gradients: Gradients, scaling: GradientScaling) -> None:
        if gradients.clip is not None or gradients.penalty is not None:
            gradients.apply_transforms(batch.entries)
        divide_unless_fused(batch, scaling)
        algorithm.update_in_cache(batch, scaling, self._for_algorithm)
        if batch.has_masters:
            foreach.copy_(batch.params, batch.weights)


def _takes_one_pass(batch: Batch) -> bool:
    return batch.fused and not batch.has_masters
