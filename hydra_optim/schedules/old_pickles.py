"""Opening a scheduler that the first release pickled whole, as `torch.save(scheduler, path)` does.

A pickle holds the path of each object's class, and the object's attributes. Importing this module makes the old paths
resolve, and `rebuild` makes the scheduler anew from the attributes.
"""

import sys
from typing import Any

from hydra_optim.schedules import options
from hydra_optim.schedules.saving import PlateauCounts, SavedSchedule, describe

Stalls = PlateauCounts

sys.modules["hydra_optim.config.schemas.schedule"] = options
sys.modules["hydra_optim.schedules.stalls"] = sys.modules[__name__]


def is_old(attributes: dict[str, Any]) -> bool:
    return "_stalls" in attributes


def rebuild(scheduler: Any, attributes: dict[str, Any]) -> None:
    """Turn the empty `scheduler` that pickle has made into the one that `attributes` describe."""
    settings, clock = attributes["_settings"], attributes["_clock"]
    scheduler.__class__ = settings.scheduler_class()  # `plateau` now has a class of its own
    scheduler.__init__(attributes["optimizer"], settings, clock)
    saved = SavedSchedule(attributes["last_epoch"], describe(settings, clock, {}), plateau=attributes["_stalls"])
    scheduler.load_state_dict(saved.to_state_dict())
