"""Starting a model from published weights, with a new head where the classes differ."""

import logging
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from hydra_optim import checkpoint_files
from hydra_optim.errors import ConfigError, some
from hydra_optim.modules import without_wrappers
from hydra_optim.structure.queries import classifier_paths

log = logging.getLogger(__name__)

Weights = dict[str, Tensor]

# The keys under which published checkpoints nest their weights.
_NESTING_KEYS = ("model", "state_dict", "model_state", "model_state_dict", "module")
_PREFIX_DEPTHS = (1, 2, 3)  # the dotted parts that a prefix may have: `encoder.` has one
_MOST_PREFIXES = 8  # only the commonest are tried, since each may cost a run of timm's filter
_ONLY_FOR_PRETRAINING = re.compile(r"mask_token|pooler|aux", re.IGNORECASE)


def load_weights(model: nn.Module, file: str, classes: list[str]) -> None:
    path = Path(file).expanduser()
    content = checkpoint_files.read(path, "model.checkpoint")
    if left_out := checkpoint_files.frozen_left_out(content):
        raise ConfigError(
            f"model.checkpoint={file} {checkpoint_files.lack_in_words(left_out)}. For the trainer's own, "
            "hydra-optim-evaluate CHECKPOINT --export DIR writes the whole model as DIR/model.safetensors: name that."
        )
    own = model.state_dict()
    weights = _rename_to_fit(_tensors(content, path), model, own)

    heads = [f"{module_path}." for module_path in classifier_paths(model)]
    classifier = [name for name in own if name.startswith(tuple(heads))]
    has_other_classes = checkpoint_files.is_ours(content) and content.get("classes", classes) != classes
    if has_other_classes or not all(_fits(weights, own, name) for name in classifier):
        weights = {name: tensor for name, tensor in weights.items() if name not in classifier}

    # Pre-training has no use for what feeds the classifier, so that may be missing too.
    optional = (*heads, "head.", "fc_norm.")
    fresh = [name for name in own if not _fits(weights, own, name) and not name.endswith("num_batches_tracked")]
    if unloaded := [name for name in fresh if not name.startswith(optional)]:
        name = unloaded[0]
        detail = f"its names begin with {some(weights, 2)}"
        if name in weights:
            detail = f"{name} is {tuple(weights[name].shape)} there and {tuple(own[name].shape)} here"
        raise ConfigError(
            f"model.checkpoint={file} leaves {len(unloaded)} of the trunk's tensors unloaded ({some(unloaded, 3)}); "
            f"{detail}. Check that model.name and model.args are those that it was made with."
        )
    unused = [name for name in weights if name not in own]
    if dropped := _in_trunk([name for name in unused if not name.startswith(optional)], weights, model):
        raise ConfigError(
            f"model.checkpoint={file} has {len(dropped)} tensors of the trunk that the model has no place for "
            f"({some(dropped, 3)}). Check that model.name and model.args are those that it was made with. To drop "
            "them on purpose, save the file without them."
        )
    model.load_state_dict({name: weights[name] for name in own if _fits(weights, own, name)}, strict=False)
    log.info("Loaded model.checkpoint.%s", f" New: {some(fresh)}." if fresh else "")
    if checkpoint_files.is_ours(content) and "averaged_model" in content:
        log.info("These are the raw weights. To start from their average, load the run's exported model.safetensors.")
    if unused:
        log.warning("Not used from model.checkpoint: %s.", some(unused))


def _in_trunk(names: list[str], weights: Weights, model: nn.Module) -> list[str]:
    """Those of the file's `names` that were part of the model's own forward pass, as a further block is.

    They are the learnt tensors under a name that the model has too, whatever its number, and further tokens.
    A decoder or a projector has a name of its own.
    """
    parts = {_top_name(name) for name in dir(model)} | {_top_name(name) for name, _ in model.named_children()}
    if list(getattr(model, "fc_norm", nn.Identity()).parameters()):  # it takes the last norm's place, as in MAE
        parts.discard("norm")
    computed = {name for name, _ in model.named_buffers()}
    return [
        name
        for name in names
        if (_top_name(name) in parts or _top_name(name).endswith(("_token", "_tokens")))
        and weights[name].is_floating_point()
        and name not in computed
        and not _ONLY_FOR_PRETRAINING.search(name)
    ]


def _top_name(name: str) -> str:
    """`layer4.0.weight` gives `layer`."""
    return name.partition(".")[0].rstrip("0123456789")


def _fits(weights: Weights, own: Weights, name: str) -> bool:
    return name in weights and weights[name].shape == own[name].shape


def _tensors(content: dict[str, Any], path: Path) -> Weights:
    inner = next((content[place] for place in _NESTING_KEYS if isinstance(content.get(place), dict)), None)
    if inner is not None:
        return _tensors(inner, path)
    tensors = {without_wrappers(str(name)): value for name, value in content.items() if isinstance(value, Tensor)}
    if not tensors:
        raise ConfigError(f"model.checkpoint={path} holds no weights, only {some(content)}.")
    return tensors


def _rename_to_fit(weights: Weights, model: nn.Module, own: Weights) -> Weights:
    """Of the ways to rename the file's weights, take the one that loads the most of the model's."""
    renamings = list(_renamings(weights, model, own))
    scores = [sum(_fits(renamed, own, name) for name in own) for _, renamed in renamings]
    best_score = max(scores)
    best_prefix, best_weights = renamings[scores.index(best_score)]
    if not best_prefix or not best_score:
        return best_weights
    for (prefix, _), score in zip(renamings, scores, strict=True):
        if score == best_score and not prefix.startswith(best_prefix):
            raise ConfigError(
                f"model.checkpoint holds this model twice, under {best_prefix} and {prefix}. Save the one you "
                "want alone."
            )
    return best_weights


def _renamings(weights: Weights, model: nn.Module, own: Weights) -> Iterator[tuple[str, Weights]]:
    """Each likely prefix, and the weights without it: as they are, and through timm's filter for this family."""
    counts = Counter(".".join(name.split(".")[:depth]) + "." for name in weights for depth in _PREFIX_DEPTHS)
    half_the_model = len(own) / 2
    prefixes = [prefix for prefix, count in counts.most_common(_MOST_PREFIXES) if count >= half_the_model]
    timms_filter = getattr(sys.modules.get(type(model).__module__), "checkpoint_filter_fn", None)
    for prefix in ["", *prefixes]:
        stripped = {name.removeprefix(prefix): tensor for name, tensor in weights.items()}
        yield prefix, stripped
        if timms_filter is None or all(_fits(stripped, own, name) for name in own):
            continue
        try:
            yield prefix, timms_filter(dict(stripped), model)
        except Exception as error:  # filters assume their own layout; under a wrong prefix they may fail
            log.debug("timm's filter failed under the prefix %r: %r", prefix, error)
