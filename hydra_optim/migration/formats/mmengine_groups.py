"""mmengine's `paramwise_cfg` as rules, and the layer-decay constructors of mmdet, mmsegmentation and mmpretrain."""

import glob
import re
from collections.abc import Collection
from itertools import groupby
from typing import Any

from hydra_optim.config import checks
from hydra_optim.errors import some
from hydra_optim.migration.formats import mmengine_levels
from hydra_optim.migration.formats.mmengine_types import read_type
from hydra_optim.migration.recipe import Choice, Recipe
from hydra_optim.migration.section import REQUIRED, Section

Rule = dict[str, Any]

_DEFAULT = "DefaultOptimWrapperConstructor"
_OF_MMPRETRAIN = "LearningRateDecayOptimWrapperConstructor"
_OF_MMDET_AND_MMSEG = "LearningRateDecayOptimizerConstructor"
_OF_BEIT = "LayerDecayOptimizerConstructor"  # mmsegmentation's older name

_NORMS = ["_BatchNorm", "_InstanceNorm", "GroupNorm", "LayerNorm"]
_BIASES = r"re:(^|\.)bias$"
_OFFSETS = "*.conv_offset"  # the layer inside a deformable convolution that predicts its offsets


def read(file: Section, wrapper: Section, recipe: Recipe, scale: float) -> Choice:
    """`scale` is the factor of `auto_scale_lr`."""
    constructors = (_DEFAULT, _OF_MMPRETRAIN, _OF_MMDET_AND_MMSEG, _OF_BEIT)
    constructor = read_type(wrapper, *constructors, key="constructor", default=_DEFAULT)
    settings, model = wrapper.section("paramwise_cfg"), file.section("model")
    if not settings.names():
        return Choice("none")
    states_decay = wrapper.has("optimizer.weight_decay")  # the constructors multiply only a decay that is written
    if constructor == _DEFAULT:
        has_dcn = "dcn" in repr(file.peek("model")).lower()
        grouping = Choice("none", rules=_default_rules(settings, recipe, scale, states_decay, has_dcn))
    elif constructor == _OF_MMPRETRAIN:
        grouping = _layer_decay_of_mmpretrain(settings, model, recipe, states_decay)
    else:
        grouping = _layer_decay_of_mmseg(settings, model, is_beits=constructor == _OF_BEIT)
    settings.ignore("bypass_duplicate")  # a tied parameter is always in one group here
    _note_ignored(settings.unread(), "paramwise_cfg", recipe)
    return grouping


def _note_ignored(keys: list[str], where: str, recipe: Recipe) -> None:
    note = f"The constructor ignores {some(keys)} in {where}: left out."
    if keys and note not in recipe.notes:
        recipe.notes.append(note)


def _default_rules(
    settings: Section, recipe: Recipe, scale: float, states_decay: bool, has_dcn: bool
) -> dict[str, Rule]:
    if settings.given("dwconv_decay_mult", checks.NON_NEGATIVE) is not None:
        settings.refuse(
            "dwconv_decay_mult", "can't be imported: no rule tells a depthwise convolution. Name them in custom_keys."
        )
    effects = {key: _effect(section, recipe, scale) for key, section in _custom_keys(settings).items()}
    rules, customised = _rules_for_keys(effects, sees_leading_dot=True)
    not_in_dcn = [_OFFSETS] if has_dcn else []
    if (factor := settings.given("bias_lr_mult", checks.NON_NEGATIVE)) not in (None, 1):
        rules["bias_lr"] = _rule(
            match=_BIASES, exclude=[*customised, *not_in_dcn], exclude_module_type=_NORMS, lr_mult=factor
        )
    if (factor := settings.given("dcn_offset_lr_mult", checks.NON_NEGATIVE)) not in (None, 1) and has_dcn:
        rules["dcn_offsets"] = _rule(match=_OFFSETS, exclude=customised, lr_mult=factor)
    if states_decay:
        rules |= _decay_rules(settings, customised, not_in_dcn)
    return rules


def _custom_keys(settings: Section) -> dict[str, Section]:
    """From the strongest key to the weakest: the longest wins, and then the first in the alphabet."""
    custom = settings.section("custom_keys")
    return {key: custom.section(key) for key in sorted(custom.names(), key=lambda key: (-len(key), key))}


def _effect(section: Section, recipe: Recipe, scale: float, *, changes_lr: bool = True) -> Rule:
    """What one custom key sets. mmengine copies all of its items into the group, where the optimizer's own count."""
    effect: Rule = {}
    if changes_lr:
        lr, lr_mult = section.given("lr", checks.NON_NEGATIVE), section.given("lr_mult", checks.NON_NEGATIVE)
        effect |= {"lr_mult": lr_mult} if lr is None else {"lr": lr * scale}
    decay, wd_mult = (section.given(key, checks.NON_NEGATIVE) for key in ("weight_decay", "decay_mult"))
    effect |= {"wd_mult": wd_mult} if decay is None else {"weight_decay": decay}
    own_keys = [key for key in section.unread() if key in recipe.optimizer.keys and key != "lr"]
    effect["options"] = {key: section.given(key, lambda value: value) for key in own_keys} or None
    _note_ignored(section.unread(), "custom_keys", recipe)
    return {key: value for key, value in effect.items() if value is not None and (value != 1 or "mult" not in key)}


def _rules_for_keys(effects: dict[str, Rule], *, sees_leading_dot: bool) -> tuple[dict[str, Rule], list[str]]:
    """One rule for each run of keys that set the same, and the patterns of all keys.

    A key cancels all weaker ones, so its rule leaves out what the stronger ones match.
    """
    rules: dict[str, Rule] = {}
    stronger: list[str] = []
    for effect, run in groupby(effects, key=effects.__getitem__):
        keys = list(run)
        if effect:
            name = re.sub(r"\W+", "_", keys[-1]).strip("_")
            match, exclude = (_patterns(each, sees_leading_dot) for each in (keys, stronger))
            rules[f"key_{len(rules) + 1}_{name}"] = _rule(match=match, exclude=exclude, **effect)
        stronger += keys
    return rules, _patterns(stronger, sees_leading_dot)


def _patterns(keys: Collection[str], sees_leading_dot: bool) -> list[str]:
    """Patterns for the names that contain any of `keys`. The default constructor calls the root's own `.name`."""
    needed = [key for key in keys if not any(other != key and other in key for other in keys)]
    patterns = [f"*{glob.escape(key)}*" for key in needed]
    of_root = [re.escape(key[1:]) for key in needed if sees_leading_dot and key.rfind(".") == 0]
    return [*patterns, f"re:^({'|'.join(of_root)})[^.]*$"] if of_root else patterns


def _decay_rules(settings: Section, customised: list[str], not_in_dcn: list[str]) -> dict[str, Rule]:
    """The first factor that is given holds: that for norms, for biases, or for vectors."""
    norm, bias, flat = (settings.given(f"{kind}_decay_mult", checks.NON_NEGATIVE) for kind in ("norm", "bias", "flat"))
    rest = {"exclude": [*customised, *not_in_dcn], "exclude_module_type": None if norm is None else _NORMS}
    rules = {
        "norms": _rule(module_type=_NORMS, exclude=customised, wd_mult=norm),
        "biases": _rule(match=_BIASES, **rest, wd_mult=bias),
        "vectors": _rule(ndim=1, **rest, wd_mult=flat),
    }
    if bias is not None:
        rules["vectors"]["exclude"] = [*customised, *not_in_dcn, _BIASES]
    return {name: rule for name, rule in rules.items() if rule.get("wd_mult", 1) != 1}


def _rule(**keys: Any) -> Rule:
    """As in mmengine, it may select nothing."""
    return {**{key: value for key, value in keys.items() if value not in (None, [])}, "optional": True}


def _layer_decay_of_mmpretrain(settings: Section, model: Section, recipe: Recipe, states_decay: bool) -> Choice:
    rules: dict[str, Rule] = {}
    if states_decay:
        effects = {key: _effect(each, recipe, 1, changes_lr=False) for key, each in _custom_keys(settings).items()}
        rules, customised = _rules_for_keys(effects, sees_leading_dot=False)
        rules |= _decay_rules(settings, customised, [])
    layer_decay = settings.get("layer_decay_rate", 1.0, checks.DECAY)
    return _layer_decay(layer_decay, mmengine_levels.of_mmpretrain(model.section("backbone")), rules)


def _layer_decay_of_mmseg(settings: Section, model: Section, *, is_beits: bool) -> Choice:
    layer_decay = settings.get("layer_decay_rate" if is_beits else "decay_rate", REQUIRED, checks.DECAY)
    kind = "layer_wise"
    if not is_beits:
        kind = settings.choice("decay_type", "layer_wise", "layer_wise", "layer_wise_vit", "stage_wise")
    levels = mmengine_levels.of_mmseg(model.section("backbone"), settings, by_stage=kind == "stage_wise")
    rules = {"biases": _rule(match="*.bias", weight_decay=0.0), "vectors": _rule(ndim=1, weight_decay=0.0)}
    return _layer_decay(layer_decay, levels, rules)


def _layer_decay(layer_decay: float, levels: list[list[str]], rules: dict[str, Rule]) -> Choice:
    """The project's levels hold even where they go against the data flow, as `stage_wise` does."""
    keys = {"layers": levels, "verify": "off", "exempt_1d": False, "exempt_hinted": False, "rules": rules}
    return Choice("layer_decay", layer_decay=layer_decay, **keys)
