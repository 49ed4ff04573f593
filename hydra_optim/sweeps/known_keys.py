"""What our own options say about a key of a stored config: its default, and how far it can go."""

import copy
import importlib
import math
from dataclasses import dataclass
from typing import Any

from hydra_optim.config.option import SCHEMAS, Settings, keys_of, parse
from hydra_optim.errors import ConfigError


@dataclass
class _OptionKey:
    """A key of a stored config that belongs to one of our options."""

    schema: type[Settings]
    node: dict[str, Any]  # the option's part of the config
    path: list[str]  # from the node to the key


def default_of(config: dict[str, Any], key: str) -> Any:
    """Our default of a key that `config` leaves out, as one stored by an earlier release may. Otherwise None."""
    found = _find_key(config, key)
    if found is None or len(found.path) != 1 or found.path[0] in found.node:
        return None
    name = found.path[0]
    return getattr(found.schema(), name) if name in keys_of(found.schema) else None


def is_at_bound(config: dict[str, Any], key: str, value: float, direction: int) -> bool:
    """Whether `key` allows nothing beyond `value`: upwards for a `direction` of 1, downwards for -1."""
    found = _find_key(config, key)
    if found is None or not _accepts(found, value):
        return value == 0 and direction < 0  # an app's own key has no check, but few can be negative
    next_float = math.nextafter(value, direction * math.inf)
    next_whole = int(value) + direction
    return not _accepts(found, next_float) and not _accepts(found, next_whole)


def _find_key(config: dict[str, Any], key: str) -> _OptionKey | None:
    """Where one of our options holds `key`, or None for an app's own key."""
    # This declares the options, and loads no torch. import-linter can't tell, since their `build` methods do.
    importlib.import_module("hydra_optim.registration")
    pieces = key.split(".")
    node: Any = config
    for depth, piece in enumerate(pieces):
        if not isinstance(node, dict):
            return None
        schema = SCHEMAS.get(str(node.get("_target_")))
        if schema is not None:
            return _OptionKey(schema, node, pieces[depth:])
        node = node.get(piece)
    return None


def _accepts(key: _OptionKey, value: float) -> bool:
    """Whether the option's checks pass with `key` set to `value`."""
    keys = {name: copy.deepcopy(key.node[name]) for name in keys_of(key.schema) if name in key.node}
    parent = keys
    for piece in key.path[:-1]:
        parent = parent.setdefault(piece, {})
    parent[key.path[-1]] = value
    try:
        parse(key.schema, keys)
    except ConfigError:
        return False
    return True
