"""Planning stays linear. Calls are counted, since times vary."""

import cProfile
import pstats
import re

import pytest
from torch import nn

import hydra_optim
from tests.helpers import config
from tests.structure import models


@pytest.mark.parametrize("varied", ["example", "layers", "rules"])
def test_four_times_the_blocks_take_at_most_four_times_the_calls(varied):
    def calls(count):
        model, cfg = nn.Sequential(*models.blocks(count)), config("grouping=layer_decay")
        if varied == "layers":
            cfg["grouping"]["layers"] = [f"{at}.*" for at in range(count)]
        if varied == "rules":
            cfg["grouping"]["rules"] = {f"rule{at}": {"match": f"{at}.norm", "lr_mult": 2} for at in range(count)}
        re.purge()  # or the second call would find its patterns compiled
        profile = cProfile.Profile()
        profile.runcall(hydra_optim.plan, cfg, model, example_inputs=models.VECTORS if varied == "example" else None)
        return pstats.Stats(profile).total_calls

    calls(2)  # imports and caches
    assert calls(80) < 4.2 * calls(20)
