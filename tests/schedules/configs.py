"""Configs for tests that need many. Hydra takes a fifth of a second to compose each, so these edit one instead."""

import functools

from hydra.core.override_parser.overrides_parser import OverridesParser

import hydra_optim
from tests import helpers


def config(*overrides):
    """As `helpers.config`. A schedule's option comes without its YAML file, which only holds its defaults."""
    parsed = OverridesParser.create().parse_overrides(list(overrides))
    choices = [each.input_line for each in parsed if each.key_or_group in ("optimizer", "grouping", "clip")]
    cfg = helpers.config(*choices)
    for override in parsed:
        *path, name = override.key_or_group.split(".")
        if path:
            functools.reduce(lambda node, key: node.setdefault(key, {}), path, cfg)[name] = override.value()
        elif name == "schedule":
            cfg["schedule"] = {"_target_": f"hydra_optim.schedules.options.{override.value()}"}
    return cfg


def build(model, *overrides, total=100, per_epoch=10):
    return hydra_optim.build(config(*overrides), model, total_steps=total, steps_per_epoch=per_epoch)
