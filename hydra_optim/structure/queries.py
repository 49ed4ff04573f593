"""Questions about a model's structure, for callers that need no plan."""

from torch import nn

from hydra_optim.structure.levels import classifier_names
from hydra_optim.structure.roles import find_roles
from hydra_optim.structure.stacks import Finder, is_container
from hydra_optim.structure.tree import Tree


def blocks_to_shard(model: nn.Module) -> list[nn.Module]:
    """The repeated blocks that FSDP2 can shard one by one."""
    tree = Tree(model)
    modules = []
    for stack in Finder(tree.root, (), least=2).stacks:
        for block in stack.blocks:
            is_tied = any(len(use.tensor.uses) > 1 for use in tree.under(block))
            if not is_tied and not is_container(block):  # a list is never called, so it would never be gathered
                modules.append(block.module)
    return modules


def classifier_paths(model: nn.Module) -> list[str]:
    """The paths of the modules whose size depends on the number of classes."""
    tree = Tree(model)
    if declared := classifier_names(tree.root):
        return declared
    heads = [tensor for tensor, role in find_roles(tree).items() if role == "head"]
    return list(dict.fromkeys(tensor.uses[0].owner.path for tensor in heads))
