"""Where a model's weights come from, as far as transformers' marks and the modules' classes tell."""

import os

from torch import nn

from hydra_optim.structure.tree import Location, Part, Tree, class_names

# transformers sets this on each parameter that `from_pretrained` loads, and on each module that it has built.
_MARK = "_is_hf_initialized"
# These load pretrained networks, and leave no sign of it.
_MODEL_LIBRARIES = {
    "timm",
    "torchvision",
    "torchaudio",
    "diffusers",
    "open_clip",
    "monai",
    "segmentation_models_pytorch",
}


def was_loaded(location: Location) -> bool:
    return vars(location.parameter.value).get(_MARK, False)


def was_built_by_transformers(part: Part) -> bool:
    """Unlike a parameter's mark, this one survives `copy.deepcopy`."""
    return vars(part.module).get(_MARK, False)


def holders_of_loaded(tree: Tree) -> set[Part]:
    """The parts with a loaded weight under them. It is empty if the marks say nothing."""
    if os.environ.get("FSDP_CPU_RAM_EFFICIENT_LOADING", "").lower() in ("true", "1"):
        return set()  # only the first rank reads the checkpoint, and all ranks need one plan
    return {part for location in filter(was_loaded, tree.locations) for part in location.owner.lineage}


def transformers_model(part: Part) -> Part | None:
    """The innermost model of transformers' that holds `part`."""
    return next((above for above in part.lineage if "PreTrainedModel" in class_names(above.module)), None)


def keeps_marks(location: Location) -> bool:
    """Whether a mark would still be there. Sharding, quantising, pruning and peft swap in their own parameters."""
    if type(location.parameter.value) is not nn.Parameter or location.name != location.plain_name:
        return False
    is_in_adapter = any(part.is_layer and part.children for part in location.owner.lineage)
    return not is_in_adapter and ".modules_to_save." not in location.name


def is_in_library_network(part: Part) -> bool:
    """Whether `part` is a piece of a model library's network. A block of timm's in a list of the user's is not."""
    return "torchvision" in _packages(part) or any(_packages(above) & _MODEL_LIBRARIES for above in part.lineage[1:])


def _packages(part: Part) -> set[str]:
    return {cls.__module__.partition(".")[0] for cls in type(part.module).__mro__}
