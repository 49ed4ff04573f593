"""Optimizers that earlier releases pickled whole, as `torch.save(optimizer, path)` does.

Those pickles hold private objects. The ones whose class still exists, such as `Step`, only serve as records of their
old attributes. The state dict's format has only gained optional keys, and needs no upgrade.
"""

import pkgutil
from collections import defaultdict
from typing import Any

_PACKAGE = "hydra_optim.optimizers"


class OldRecord:
    """Receives the attributes of an object whose class is gone."""


OLD_CLASSES: dict[str, Any] = {  # see `old_classes`
    # The first release.
    f"{_PACKAGE}.kernels.SGD": f"{_PACKAGE}.algorithms.sgd:SGD",
    f"{_PACKAGE}.kernels.Adam": f"{_PACKAGE}.algorithms.adam:Adam",
    f"{_PACKAGE}.lamb.Lamb": f"{_PACKAGE}.algorithms.lamb:Lamb",
    f"{_PACKAGE}.clip._Norm": f"{_PACKAGE}.clip:Norm",
    f"{_PACKAGE}.clip._Value": f"{_PACKAGE}.clip:Value",
    f"{_PACKAGE}.clip._Adaptive": f"{_PACKAGE}.clip:Adaptive",
    f"{_PACKAGE}.penalty._Penalty": OldRecord,
    f"{_PACKAGE}.masters.Slot": OldRecord,
    f"{_PACKAGE}.scratch.Scratch": OldRecord,
    # The second.
    f"{_PACKAGE}.algorithms.SGD": f"{_PACKAGE}.algorithms.sgd:SGD",
    f"{_PACKAGE}.algorithms.Adam": f"{_PACKAGE}.algorithms.adam:Adam",
    f"{_PACKAGE}.algorithms.Lamb": f"{_PACKAGE}.algorithms.lamb:Lamb",
    f"{_PACKAGE}.checkpoint.StateKind": OldRecord,
    f"{_PACKAGE}.groups.Labels": OldRecord,
    # Both.
    f"{_PACKAGE}.muon.Muon": f"{_PACKAGE}.algorithms.muon:Muon",
    f"{_PACKAGE}.muon.MuonWithAdamW": f"{_PACKAGE}.algorithms.muon:MuonWithAdamW",
}


def upgrade_pickled_optimizer(pickled: dict[str, Any]) -> dict[str, Any]:
    """What `Optimizer.__getstate__` gives today, whichever release wrote it."""
    if "version" in pickled:
        return pickled
    step = vars(pickled["_step"])
    algorithm = step["algorithm"]
    state = defaultdict(dict, {key: dict(found) for key, found in algorithm.state.items() if hasattr(key, "grad")})
    common = {
        "version": 1,
        "algorithm": algorithm,
        "param_groups": list(algorithm.param_groups),
        "state": state,
        "configured": pickled["_configured"],
        "built_groups": sum(not str(group.get("name")).startswith("added_") for group in algorithm.param_groups),
        "steps": 0,
        "state_bits": 32,
        "stochastic_rounding": False,
    }
    if "_name" not in pickled:
        return {**common, **_from_second_release(step, vars(pickled["_kind"]))}
    for param, slot in step["slots"].items():
        if slot.master is not None:
            state[param]["master"] = slot.master
    return {**common, **_from_first_release(step, pickled["_name"])}


def _from_first_release(step: dict[str, Any], name: str) -> dict[str, Any]:
    penalty = step["penalty"]
    if isinstance(penalty, OldRecord):  # one class, with the switch `signs`, served as both L1 and L2
        old = vars(penalty)
        penalty = pkgutil.resolve_name(f"{_PACKAGE}.penalty:{'L1' if old['signs'] else 'L2'}")(old["coeff"])
    return {
        "name": name,
        "state_keys": None,
        "clip": step["global_clip"] or step["clip"],
        "penalty": penalty,
        "master_weights": step["master_weights"],
        "requires_fused": step["insists"],
        "backend": "auto",
        "made_for": {param: (param.shape, str(slot.dtype)) for param, slot in step["slots"].items()},
        "paused": None,
        "average": None,
    }


def _from_second_release(step: dict[str, Any], kind: dict[str, Any]) -> dict[str, Any]:
    settings = vars(step["settings"])
    return {
        "name": kind["name"],
        "state_keys": kind["keys"],
        **{key: settings[key] for key in ("clip", "penalty", "master_weights", "requires_fused", "backend")},
        "made_for": {param: (made_for.shape, made_for.dtype) for param, made_for in step["made_for"].items()},
        "paused": step["_paused"],
        "average": None if step["average"] is None else _average_of_second_release(vars(step["average"])),
    }


def _average_of_second_release(old: dict[str, Any]) -> dict[str, Any]:
    return {
        "decay": old["decay"],
        "warmup": old["warmup"],
        "updates": old["_updates"],
        "statistics": {name: (found.buffers, found.key, found.average) for name, found in old["_statistics"].items()},
        "statistics_are_fresh": old["_writes_at_build"] == 0,
        "has_started": old["_has_started"],
        "is_in_model": old["is_in_model"],
    }
