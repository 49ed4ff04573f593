"""What a search draws and prunes, with no jobs."""

import random

import optuna
import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from hydra_optim.errors import ConfigError
from hydra_optim.sweeps.study import Sampler, Study, distribution_of

TPE = {"_target_": "optuna.samplers.TPESampler", "seed": 0, "n_startup_trials": 3}


def read(sweep):
    return distribution_of(OverridesParser.create().parse_override(f"x={sweep}"))


@pytest.mark.parametrize(
    ("sweep", "expected"),
    [
        ("interval(0,1)", FloatDistribution(0, 1)),
        ("tag(log,interval(1e-4,1e-2))", FloatDistribution(1e-4, 1e-2, log=True)),
        ("int(interval(1,9))", IntDistribution(1, 9)),
        ("range(1,9,2)", IntDistribution(1, 7, step=2)),
        ("range(9,1,-2)", IntDistribution(3, 9, step=2)),
        ("range(0.5,1.0,0.125)", FloatDistribution(0.5, 0.875, step=0.125)),
        ("shuffle(range(1,4))", CategoricalDistribution([1, 2, 3])),
        ("null,'a,b',[1,2],0.5", CategoricalDistribution(["'a,b'", "[1,2]", "null", 0.5])),
    ],
)
def test_hydras_sweeps_as_distributions(sweep, expected):
    found = read(sweep)
    if isinstance(expected, CategoricalDistribution):
        assert set(found.choices) == set(expected.choices)
    else:
        assert found == expected


@pytest.mark.parametrize("sweep", ["interval(2,1)", "tag(log,interval(0,1))", "range(3,3)"])
def test_an_impossible_range_is_named(sweep):
    with pytest.raises(ConfigError, match=r"^x=.* can't be searched"):
        read(sweep)


@pytest.mark.parametrize("seed", range(4))
def test_pruning_is_optunas_successive_halving(seed):
    draw, direction, factor = random.Random(seed), ("minimize", "maximize")[seed % 2], 2 + seed // 2
    ours = Study(optuna.storages.InMemoryStorage(), "ours", direction, keep=1 / factor + 1e-4)
    theirs = optuna.create_study(direction=direction, pruner=optuna.pruners.SuccessiveHalvingPruner(1, factor))
    decisions = []
    for _ in range(40):
        one, other = ours.optuna.ask(), theirs.ask()
        for index, rung in enumerate([0.22, 0.44, 0.67]):
            value = draw.randint(0, 9)
            other.report(value, factor**index)
            decisions.append(other.should_prune())
            assert ours.is_pruned(one, rung, value) == decisions[-1]
            if decisions[-1]:
                break
    assert set(decisions) == {True, False}


@pytest.mark.parametrize("keys", [TPE, {"_target_": "optuna.samplers.NSGAIISampler", "seed": 0, "population_size": 3}])
def test_every_point_of_a_small_space_is_drawn_once(keys):
    study = Study(optuna.storages.InMemoryStorage(), "search", "minimize", keep=0.5)
    sampler = Sampler({"x": read("range(0,4)"), "y": read("a,b")}, keys)
    while drawn := sampler.draw(study.trials, "minimize"):
        study.optuna.tell(study.add(drawn), drawn.params["x"])
    points = sorted((trial.params["x"], trial.params["y"]) for trial in study.trials)
    assert points == [(x, y) for x in range(4) for y in "ab"]
