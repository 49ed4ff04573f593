"""A recipe against the `override` lines of a plain `@hydra.main` app."""

import sys

import hydra
import pytest
from hydra.core.hydra_config import HydraConfig
from torch import nn

import hydra_optim
from hydra_optim import ConfigError
from hydra_optim.config import compat


@pytest.fixture
def momentum_of(tmp_path, monkeypatch):
    """Builds in an app with these `override` lines and these words. Gives the momentum, or None for AdamW."""

    def build(overridden, words):
        quiet = ["hydra/job_logging: none", "hydra/hydra_logging: none"]
        entries = "".join(f"  - override {choice}\n" for choice in [*overridden, *quiet])
        (tmp_path / "app.yaml").write_text(f"defaults:\n  - hydra_optim\n{entries}  - _self_\n")
        monkeypatch.setattr(sys, "argv", ["app.py", *words, f"hydra.run.dir={tmp_path}"])
        monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
        monkeypatch.setattr(HydraConfig.instance(), "cfg", None)  # Hydra would leave this job's config behind
        built = []

        @hydra.main(config_path=str(tmp_path), config_name="app", **compat.main_arguments())
        def main(cfg):
            built.extend(hydra_optim.build(cfg, nn.Linear(2, 2), total_steps=30))

        hydra_optim.register()
        main()
        return built[0].defaults.get("momentum")

    return build


@pytest.mark.parametrize(
    ("overridden", "advice"),
    [
        (["optimizer: sgd"], "pass optimizer=recipe_swin for the recipe's choice, or optimizer=sgd for yours"),
        (["optimizer: sgd", "schedule: linear"], "pass optimizer=recipe_swin schedule=recipe_swin for"),
        (["penalty: l1"], "`override penalty: l1`"),
    ],
)
def test_a_typed_recipe_that_the_defaults_list_wins_over_is_refused(momentum_of, overridden, advice):
    with pytest.raises(ConfigError, match=advice):
        momentum_of(overridden, ["recipe=swin"])


@pytest.mark.parametrize(
    ("overridden", "words", "momentum"),
    [
        (["optimizer: sgd"], ["recipe=swin", "optimizer=recipe_swin"], None),
        (["optimizer: sgd"], ["recipe=swin", "optimizer=sgd"], 0.9),
        ([], ["recipe=swin", "optimizer=sgd"], 0.9),
        (["recipe: swin", "optimizer: sgd"], [], 0.9),
    ],
)
def test_a_choice_beside_the_recipe_wins(momentum_of, overridden, words, momentum):
    assert momentum_of(overridden, words) == momentum
