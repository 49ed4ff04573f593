"""All that planning knows of a model, read once."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import nn

from hydra_optim.structure.blocks import FlowClues
from hydra_optim.structure.flow import Flow
from hydra_optim.structure.roles import find_roles
from hydra_optim.structure.tracer import Untraceable, trace
from hydra_optim.structure.tree import NamedParameter, Tree


@dataclass(frozen=True)
class ModelView:
    """A model's tree, its data flow if a pass was recorded, and what follows from those."""

    tree: Tree
    flow: Flow | None = None
    tracing_failure: str = ""  # a sentence that says why an example gave no flow

    @classmethod
    def read(cls, model: nn.Module, example_inputs: Any = None) -> "ModelView":
        tree = Tree(model)
        if example_inputs is None:
            return cls(tree)
        try:
            return cls(tree, trace(tree, example_inputs))
        except Untraceable as reason:
            return cls(tree, None, f"The model can't be traced, so names decide in place of example_inputs: {reason}.")

    @cached_property
    def roles(self) -> dict[NamedParameter, str]:
        return find_roles(self.tree, self.flow_clues)

    @cached_property
    def flow_clues(self) -> FlowClues | None:
        return FlowClues(self.flow) if self.flow else None
