"""Users' patterns: what they select, and what happens when one matches nothing."""

import copy
import fnmatch
import functools
import glob
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from itertools import pairwise

from hydra_optim.errors import ConfigError, some, warn
from hydra_optim.structure.tree import Location, NamedParameter, Part, Tree

_MAX_NAMES_COMPARED = 5000  # difflib is slow
_MAX_SUGGESTIONS = 3


def matcher(pattern: str, key: str) -> Callable[[str], object]:
    """A test of parameter names: a glob over the whole name or a module's path, or `re:` and a regex."""
    if pattern.startswith("re:"):
        try:
            return re.compile(pattern[3:]).search
        except re.error as error:
            raise ConfigError(f"{key}={pattern} is not a regular expression: {error}.") from None
    if not is_glob(pattern):
        return lambda name: name == pattern or name.startswith(f"{pattern}.")
    return re.compile(f"{fnmatch.translate(pattern)}|{fnmatch.translate(pattern + '.*')}").match


def is_glob(text: str) -> bool:
    return any(wildcard in text for wildcard in "*?[")


def nearest(pattern: str, names: Iterable[str]) -> str:
    """A sentence with the names, or modules' paths, that `pattern` may have meant."""
    names = list(names)
    word = pattern.removeprefix("re:").strip("^$*.").lower()
    paths = list(dict.fromkeys(path for name in names for path in paths_to(name)))
    containing = [path for path in paths if word and word in path.lower()]
    near = containing[:_MAX_SUGGESTIONS]
    if not near:
        near = get_close_matches(word, paths[:_MAX_NAMES_COMPARED], n=_MAX_SUGGESTIONS, cutoff=0.5)
    if near:
        return f"The nearest names are {some(near)}."
    return f"Names begin with {some(dict.fromkeys(name.split('.')[0] for name in names), 8)}."


def paths_to(name: str) -> list[str]:
    """`a`, `a.b` and `a.b.c`, for `a.b.c`."""
    pieces = name.split(".")
    return [".".join(pieces[:end]) for end in range(1, len(pieces) + 1)]


class Selector:
    """Finds what patterns select in one model. A pruned or parametrized parameter also answers to its plain name."""

    def __init__(self, tree: Tree, strict: bool = True):
        self.tree, self._strict, self._silent = tree, strict, False

    def silent(self) -> "Selector":
        """A selector for which it is no fault to match nothing."""
        selector = copy.copy(self)
        selector._silent = True
        return selector

    def complain(self, problem: str) -> None:
        """Raise `problem`, or only warn of it with `grouping.strict=false`. A silent selector does neither."""
        if self._silent:
            return
        if self._strict:
            raise ConfigError(f"{problem} If that is meant, set grouping.strict=false.")
        warn(problem)

    def locations(self, key: str, pattern: str) -> list[Location]:
        return self._matching(key, pattern, matcher(pattern, key), self._candidates(pattern))

    def containing(self, key: str, word: str) -> list[Location]:
        return self._matching(key, word, lambda name: word in name, self.tree.locations)

    def parameters(self, key: str, patterns: Iterable[str]) -> set[NamedParameter]:
        """A tied parameter is selected by any of its names."""
        return {location.parameter for pattern in patterns for location in self.locations(key, pattern)}

    def parts(self, key: str, pattern: str) -> list[Part]:
        """The outermost modules that `pattern` selects whole."""
        chosen = set(self.locations(key, pattern))

        def outermost(part: Part) -> list[Part]:
            if chosen.issuperset(self.tree.under(part)):
                return [part]
            return [found for child in part.children for found in outermost(child)]

        return outermost(self.tree.root)

    def _matching(
        self, key: str, pattern: str, test: Callable[[str], object], candidates: list[Location]
    ) -> list[Location]:
        found = [location for location in candidates if test(location.name) or test(location.plain_name)]
        if not found and not self._silent:
            names = (location.name for location in self.tree.locations)
            self.complain(f"{key}={pattern} matches no parameter. {nearest(pattern, names)}")
        return found

    def _candidates(self, pattern: str) -> list[Location]:
        """The locations worth testing against `pattern`, so that many patterns don't each try every name.

        A match must contain each literal piece of the pattern, and each pair of them. The rarest narrows it most.
        """
        if pattern.startswith("re:") or "[" in pattern:
            return self.tree.locations
        literals = [pieces for pieces in _pieces_and_pairs(pattern) if not is_glob(pieces)]
        return min((self._index.get(pieces, []) for pieces in literals), key=len, default=self.tree.locations)

    @functools.cached_property
    def _index(self) -> dict[str, list[Location]]:
        index = defaultdict(list)
        for location in self.tree.locations:
            for pieces in _pieces_and_pairs(location.name) | _pieces_and_pairs(location.plain_name):
                index[pieces].append(location)
        return index


def _pieces_and_pairs(name: str) -> set[str]:
    """`a`, `b`, `c`, `a.b` and `b.c`, for `a.b.c`."""
    pieces = name.split(".")
    return {*pieces, *map(".".join, pairwise(pieces))}


def as_pattern(path: str) -> str:
    """`path` for an override: in quotes if Hydra would read it as something else, such as `0.1` or `null`."""
    is_plain = re.fullmatch(r"(?!(null|true|false|inf|nan)$)[a-z_][\w.-]*", path, re.IGNORECASE | re.ASCII)
    return path if is_plain else json.dumps(glob.escape(path), ensure_ascii=False)
