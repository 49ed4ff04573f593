"""A recipe that a plain `@hydra.main` app's defaults list overrides in full."""

import sys
import warnings

import hydra
import pytest
from hydra.core.hydra_config import HydraConfig
from torch import nn

import hydra_optim
from hydra_optim.config import compat

ALL_OF_SWINS = ["optimizer: sgd", "schedule: linear", "clip: value"]


@pytest.mark.parametrize(
    ("overridden", "words", "advice"),
    [
        (ALL_OF_SWINS, ["clip=none"], "pass optimizer=recipe_swin schedule=recipe_swin."),
        (ALL_OF_SWINS[:2], [], None),
        ([], ["optimizer=sgd", "schedule=linear", "clip=value"], None),
    ],
)
def test_only_a_recipe_that_the_defaults_list_undoes_gets_a_warning(tmp_path, monkeypatch, overridden, words, advice):
    entries = "".join(f"  - override {choice}\n" for choice in overridden)
    quiet = "  - override hydra/job_logging: none\n  - override hydra/hydra_logging: none\n"
    (tmp_path / "app.yaml").write_text(f"defaults:\n  - hydra_optim\n{entries}{quiet}  - _self_\n")
    monkeypatch.setattr(sys, "argv", ["app.py", "recipe=swin", *words, f"hydra.run.dir={tmp_path}"])
    monkeypatch.setattr(HydraConfig.instance(), "cfg", None)  # Hydra would leave this job's config behind
    messages = []

    @hydra.main(config_path=str(tmp_path), config_name="app", **compat.main_arguments())
    def main(cfg):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            hydra_optim.build(cfg, nn.Linear(2, 2), total_steps=30)
        messages.append(" ".join(str(warning.message) for warning in caught))

    hydra_optim.register()
    main()
    if advice:
        assert messages[0].startswith("recipe=swin changes nothing") and messages[0].endswith(advice)
    else:
        assert messages == [""]
