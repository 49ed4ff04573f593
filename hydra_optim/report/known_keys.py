"""What our own options say about a key of a stored config: its default, and how far it can go."""

import copy
import importlib
import math
from typing import Any

from hydra_optim.config.schema import SCHEMAS, Settings, keys_of, parse
from hydra_optim.errors import ConfigError


def default_of(config: dict[str, Any], key: str) -> Any:
    """The value that `key` has where `config` leaves it out, as one stored by an earlier release may."""
    option = _find_option(config, key)
    if option is None:
        return None
    schema, _, path = option
    return getattr(schema(), path[0]) if len(path) == 1 and path[0] in keys_of(schema) else None


def is_at_bound(config: dict[str, Any], key: str, value: float, direction: int) -> bool:
    """Whether `key` allows nothing beyond `value`: upwards for a `direction` of 1, downwards for -1."""
    option = _find_option(config, key)
    if option is None or not _accepts(*option, value):
        return value == 0 and direction < 0  # an app's own key has no check, but few can be negative
    next_float = math.nextafter(value, direction * math.inf)
    next_whole = int(value) + direction
    return not _accepts(*option, next_float) and not _accepts(*option, next_whole)


def _find_option(config: dict[str, Any], key: str) -> tuple[type[Settings], dict[str, Any], list[str]] | None:
    """The option of ours that holds `key`: its schema, its node in `config`, and the key's path inside that node."""
    # This declares the options, and loads no torch. import-linter can't tell, since their `build` methods do.
    importlib.import_module("hydra_optim.registration")
    pieces = key.split(".")
    node: Any = config
    for depth, piece in enumerate(pieces):
        if not isinstance(node, dict):
            return None
        schema = SCHEMAS.get(str(node.get("_target_")))
        if schema is not None:
            return schema, node, pieces[depth:]
        node = node.get(piece)
    return None


def _accepts(schema: type[Settings], node: dict[str, Any], path: list[str], value: float) -> bool:
    keys = {name: copy.deepcopy(node[name]) for name in keys_of(schema) if name in node}
    parent = keys
    for piece in path[:-1]:
        parent = parent.setdefault(piece, {})
    parent[path[-1]] = value
    try:
        parse(schema, keys)
    except ConfigError:
        return False
    return True
