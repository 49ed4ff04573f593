"""The back end for any accelerator, and for shards: torch's multi-tensor kernels, on as many tensors as they take."""

from torch import Tensor

from hydra_optim.optimizers import clip, layout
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
from hydra_optim.optimizers.batch import Batch, GradientScaling
from hydra_optim.optimizers.norms import total_norm
from hydra_optim.optimizers.table import ParameterTable, TableEntry

# The fused kernels of other devices may take `grad_scale` and `found_inf` and ignore them, as those of MPS have.
DEVICES_THAT_UNSCALE = ("cpu", "cuda")


class Foreach(Backend):
    def __init__(self, table: ParameterTable):
        super().__init__(table)
        devices = {entry.param.device for entry in table.started}
        self._kernels_unscale = all(device.type in DEVICES_THAT_UNSCALE for device in devices)
        all_fused = all(entry.fused for entry in table.started)
        on_accelerators = not any(map(layout.one_at_a_time, devices))
        # If every kernel reads the skip flag itself, the step needn't wait for the accelerator to learn it.
        self._is_plain = table.settings.state_format.is_plain
        self._kernels_skip = self._kernels_unscale and all_fused and on_accelerators and self._is_plain
        # The batches last for as long as the same entries have gradients.
        self._batched: list[TableEntry] = []
        self._batches: list[Batch] = []

    def limit_global_norm(self, gradients: Gradients, limits: NormLimits) -> Tensor:
        if gradients.transforms:
            if not self._is_plain and not gradients.has_users_transform:
                return gradients.limit(norm_after_transforms(self, gradients, limits.norm_type), limits)
            self.apply_pending(gradients)
        weights = (entry.weight if gradients.are_in_masters else entry.param for entry in gradients.active)
        return gradients.limit(total_norm(clip.gradients(weights), limits.norm_type), limits)

    def is_known_to_skip(self, gradients: Gradients) -> bool:
        return not self._kernels_skip and gradients.wait_for_skip()

    def update(self, algorithm: BuiltIn, gradients: Gradients, average_share: float | Tensor | None) -> None:
        if self._is_plain:
            self._update_in_place(algorithm, gradients, average_share)
            return
        if gradients.has_users_transform:
            self.apply_pending(gradients)
        count_steps(self.table, gradients)
        update_in_tiles(self, algorithm, gradients)
        self.move_averages(gradients, average_share)

    def _update_in_place(self, algorithm: BuiltIn, gradients: Gradients, average_share: float | Tensor | None) -> None:
        if gradients.active != self._batched:
            self._batched, self._batches = gradients.active, batches_of(gradients.active)
        if gradients.transforms or not self._kernels_unscale:
            self.apply_pending(gradients)
        self.load_into_masters(gradients)
        count_steps(self.table, gradients)
        scaling = GradientScaling(gradients.divisor, gradients.skip)
        for batch in self._batches:
            divide_unless_fused(batch, scaling)
        algorithm.update_together(self._batches, scaling)
        self.finish_update(gradients, average_share)
