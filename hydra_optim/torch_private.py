"""torch's private names. This is the one module that uses them, so a new torch can break only this file."""

from torch.nn.modules.batchnorm import _BatchNorm as BatchNormBase
from torch.nn.modules.batchnorm import _NormBase as RunningNormBase  # BatchNorm and InstanceNorm
from torch.nn.modules.conv import _ConvNd as ConvBase
from torch.nn.modules.instancenorm import _InstanceNorm as InstanceNormBase
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = [
    "BatchNormBase",
    "ConvBase",
    "InstanceNormBase",
    "RunningNormBase",
    "TorchDispatchMode",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
]
