"""What identifies a run's config: storing it without secrets, and comparing two of them leaf by leaf.

A record is a result or a checkpoint. Its `config` has the resolved values, but text from the environment is masked.
Its `interpolations` has, by dotted key, the leaves that only follow other keys, the time or the job's folder. Those
are compared as they are written, so that `seed${seed}` is the same in every job.
"""

import hmac
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

KeyPath = tuple[str, ...]

_MASKED = re.compile(r"(?P<interpolation>.*\$\{.*) \(digest (?P<digest>[0-9a-f]{12})\)", re.DOTALL)
_RESOLVER_CALL = re.compile(r"\$\{\s*(?P<name>[\w.-]+)\s*:\s*['\"]?(?P<argument>\w*)")
# `${key}`, or one of OmegaConf's resolvers that take a key. Of `${a.${b}}` this finds `a.` and `b`.
_KEY_REFERENCE = re.compile(r"\$\{\s*(?:oc\.(?:select|deprecated|dict\.\w+)\s*:\s*['\"]?)?([\w.\[\]/@-]*)\s*[}$,'\"]")
_SHORTEST_SECRET = 6  # characters; a shorter text, such as a rank, is part of too many others
_JOB_RESOLVERS = {"now", "hydra"}  # their values differ from one launch or job to the next


def describe(written: dict[str, Any], resolved: dict[str, Any], salt: str, seed_key: str | None) -> dict[str, Any]:
    """A record's `config`, `interpolations` and `salt`, from a config as it is written and as it is resolved."""
    references = References(written)

    def visit(path: KeyPath, text: Any, value: Any) -> tuple[Any, Any]:
        """A value as it is stored, and as it is compared."""
        if isinstance(text, dict) and isinstance(value, dict):
            pairs = {key: visit((*path, key), text.get(key), item) for key, item in value.items()}
            return {key: pair[0] for key, pair in pairs.items()}, {key: pair[1] for key, pair in pairs.items()}
        if isinstance(text, list) and isinstance(value, list) and len(text) == len(value):
            items = [visit((*path, str(at)), text[at], item) for at, item in enumerate(value)]
            return [item[0] for item in items], [item[1] for item in items]
        if not is_interpolation(text):
            return value, value
        origin = references.origin_of(path)
        is_seed = ".".join(path) == seed_key
        if origin.reads_environment and _has_text(value) and value != text and not is_seed:
            value = mask(text, value, salt)
        if not any(map(_brings_outside_value, _RESOLVER_CALL.finditer(text))):
            return value, text
        if origin.follows_job or seed_key in origin.keys:  # so only the variables that it reads can be compared
            variables = [os.environ.get(call["argument"]) for call in _calls_of_environment(text)]
            return value, mask(text, variables, salt) if variables else text
        return value, value

    stored, compared = visit((), written, resolved)
    values = flatten(stored)
    interpolations = {key: text for key, text in flatten(compared).items() if not same(values.get(key), text)}
    return {"config": stored, "interpolations": interpolations, "salt": salt}


def is_interpolation(value: Any) -> bool:
    return isinstance(value, str) and "${" in value


def _brings_outside_value(call: re.Match[str]) -> bool:
    """Whether a resolver may give something that the config doesn't show. OmegaConf's own don't, but for `oc.env`."""
    name = call["name"]
    return name == "oc.env" or not (name in _JOB_RESOLVERS or name.startswith("oc."))


def _calls_of_environment(text: str) -> list[re.Match[str]]:
    """The calls of `oc.env`, and of a user's resolver like it: one with `env` in its name, or given a variable's."""
    calls = filter(_brings_outside_value, _RESOLVER_CALL.finditer(text))
    return [call for call in calls if "env" in call["name"].lower() or call["argument"] in os.environ]


def _has_text(value: Any) -> bool:
    return any(isinstance(leaf, str) for _, leaf in leaves(value))


@dataclass
class Origin:
    """Where an interpolation's value comes from, directly or through other keys."""

    keys: set[str]
    reads_environment: bool = False
    follows_job: bool = False


class References:
    """How the interpolations of an unresolved config refer to each other."""

    def __init__(self, written: dict[str, Any]):
        self._texts = {path: leaf for path, leaf in leaves(written) if is_interpolation(leaf)}

    def origin_of(self, start: KeyPath) -> Origin:
        origin, pending, seen = Origin(set()), [start], {start}
        while pending:
            path = pending.pop()
            text = self._texts[path]
            origin.reads_environment |= bool(_calls_of_environment(text)) or "os.environ" in text
            origin.follows_job |= any(call["name"] in _JOB_RESOLVERS for call in _RESOLVER_CALL.finditer(text))
            for reference in _KEY_REFERENCE.findall(text):
                target = _absolute(reference, path)
                origin.keys.add(".".join(target))
                related = {other for other in self._texts if other[: len(target)] == target[: len(other)]}
                pending += related - seen
                seen |= related
        return origin


def _absolute(reference: str, leaf: KeyPath) -> KeyPath:
    """The path that `${reference}` names. One leading dot is the leaf's own mapping, and each further one goes up."""
    dots = len(reference) - len(reference.lstrip("."))
    start = leaf[:-dots] if dots else ()
    return (*start, *filter(None, re.split(r"[.\[\]]", reference)))


def mask(interpolation: str, value: Any, salt: str) -> str:
    digest = hmac.new(salt.encode(), json.dumps(value).encode(), "sha256").hexdigest()
    return f"{interpolation} (digest {digest[:12]})"


def interpolation_of(value: Any) -> str | None:
    """The interpolation that a masked value stands for, or None if `value` isn't masked."""
    found = _MASKED.fullmatch(value) if isinstance(value, str) else None
    return found["interpolation"] if found else None


def without_environment(message: str, written: dict[str, Any]) -> str:
    """`message` with an interpolation in place of the text of each variable that the unresolved config reads."""
    texts = [leaf for _, leaf in leaves(written) if is_interpolation(leaf)]
    for name in {call["argument"] for text in texts for call in _calls_of_environment(text)}:
        if len(value := os.environ.get(name, "")) >= _SHORTEST_SECRET:
            message = message.replace(value, f"${{oc.env:{name}}}")
    return message


def with_environment(record: dict[str, Any]) -> dict[str, Any]:
    """A record's config, with its masked values read from this environment. One that isn't set stays masked."""
    known = record.get("unmasked", {})  # an earlier release stored the text itself

    def as_written(_: KeyPath, leaf: Any) -> Any:
        return interpolation_of(leaf) or (leaf.replace("${", r"\${") if isinstance(leaf, str) else leaf)

    def unmask(path: KeyPath, leaf: Any) -> Any:
        if not interpolation_of(leaf):
            return leaf
        if leaf in known:
            return known[leaf]
        try:
            value = OmegaConf.select(written, ".".join(path), default=leaf)
            return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
        except OmegaConfBaseException:
            return leaf

    written = OmegaConf.create(_map_leaves(as_written, record["config"]))
    return dict(_map_leaves(unmask, record["config"]))


def comparable_config(record: dict[str, Any]) -> dict[str, Any]:
    """The values that identify a record's run, by dotted key."""
    interpolations, ignored = record.get("interpolations", {}), record.get("ignored_keys", ())
    values = {key: value for key, value in flatten(record["config"]).items() if not is_under(key, interpolations)}
    return {key: value for key, value in {**values, **interpolations}.items() if not _is_ignored(key, ignored)}


def _is_ignored(key: str, ignored: Iterable[str]) -> bool:
    return is_under(key, ignored) or f".{key}".endswith(".grouping.verify")  # a check changes no result


def differing_keys(one: dict[str, Any], other: dict[str, Any]) -> list[str]:
    """The dotted keys in which two records' configs differ. A key that one lacks counts as null there.

    A key is the same if it is written the same, as `${now:%H}` is; or if it has the same value, however it is written.
    """
    written = comparable_config(one), comparable_config(other)
    ignored = [*one.get("ignored_keys", ()), *other.get("ignored_keys", ())]
    return [
        key
        for key in {**written[0], **written[1]}
        if not same(written[0].get(key), written[1].get(key))
        and not same(value_at(one["config"], key), value_at(other["config"], key))
        and not is_under(key, ignored)
    ]


def same(one: Any, other: Any) -> bool:
    """NaN equals itself here. A masked value equals another with its digest, whichever interpolation gave it."""
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(same, one, other))
    if interpolation_of(one) and interpolation_of(other):
        return bool(one.rpartition(" ")[2] == other.rpartition(" ")[2])
    return bool(one == other) or json.dumps(one) == json.dumps(other)


def value_at(config: dict[str, Any], key: str) -> Any:
    """The value of a dotted key, or None. A mapping's own keys may have dots in them."""
    if key in config:
        return config[key]
    for name, value in config.items():
        if isinstance(value, dict) and key.startswith(f"{name}."):
            return value_at(value, key.removeprefix(f"{name}."))
    return None


def is_under(key: str, parents: Iterable[str]) -> bool:
    """Whether a dotted key is one of `parents`, or lies below one."""
    return f"{key}.".startswith(tuple(f"{parent}." for parent in parents))


def flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """A config by dotted keys. A list stays one value."""
    flat = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def leaves(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Every value that is neither a mapping nor a list, with its path."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, str(key)))
    else:
        yield path, value


def _map_leaves(function: Any, value: Any, path: KeyPath = ()) -> Any:
    if isinstance(value, dict):
        return {key: _map_leaves(function, item, (*path, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_leaves(function, item, (*path, str(at))) for at, item in enumerate(value)]
    return function(path, value)
