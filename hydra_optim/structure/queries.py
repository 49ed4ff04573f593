"""Questions about a model's structure, for callers that need no plan."""

from torch import nn

from hydra_optim.structure.blocks import FULL_BLOCK, NameClues, find_runs
from hydra_optim.structure.roles import find_roles
from hydra_optim.structure.tree import Tree, classifier_names, is_container


def blocks_to_shard(model: nn.Module) -> list[nn.Module]:
    """The repeated blocks that FSDP2 can shard one by one."""
    tree = Tree(model)
    blocks = [block for run in find_runs(tree.root, NameClues(), (), FULL_BLOCK) for block in run.blocks]
    untied = [block for block in blocks if all(len(found.locations) == 1 for found in tree.parameters_of(block))]
    return [block.module for block in untied if not is_container(block)]  # a list is never called, nor gathered


def classifier_paths(model: nn.Module) -> list[str]:
    """The paths of the modules whose size depends on the number of classes."""
    tree = Tree(model)
    if declared := classifier_names(tree.root):
        return declared
    heads = [parameter for parameter, role in find_roles(tree).items() if role == "head"]
    return list(dict.fromkeys(parameter.locations[0].owner.path for parameter in heads))
