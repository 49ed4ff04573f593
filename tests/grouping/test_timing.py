"""The grouping's side of stages: what a plan says about when each parameter group trains."""

import hydra.utils
import pytest

import hydra_optim
from hydra_optim import ConfigError
from hydra_optim.schedules.timing import Timing
from tests.helpers import config, small_vit, tensors

pytestmark = pytest.mark.quick


def plan_with(*overrides, **grouping):
    cfg = config(*overrides)
    cfg["grouping"].update(grouping)
    return hydra_optim.plan(cfg, small_vit())


def timings(plan):
    return {entry.name: entries[0].timing for entries in plan.groups.values() for entry in entries}


def test_a_rules_timing_splits_groups_and_is_shown():
    plan = plan_with(rules={"body": {"exclude": "head", "start": "2ep", "stop": 0.9, "warmup": 50}})
    assert timings(plan)["head.weight"] == Timing()
    assert timings(plan)["blocks.0.mlp.fc1.weight"] == Timing(start="2ep", stop="90%", warmup=50)
    stored = {group["name"]: (group["start"], group["stop"]) for group in plan.to_dict()["groups"]}
    assert stored == {
        "all": (None, None),
        "all.no_decay": (None, None),
        "all+body": ("2ep", "90%"),
        "all+body.no_decay": ("2ep", "90%"),
    }
    rows = {line.split()[0]: line.split()[-3:] for line in str(plan).splitlines()}
    assert (rows["group"], rows["all+body"]) == (["start", "stop", "warmup"], ["2ep", "90%", "50"])


def test_a_start_of_zero_is_no_stage():
    plan = plan_with(rules={"body": {"exclude": "head", "start": "0ep", "warmup": 0}})
    assert not plan.has_stages
    assert list(plan.groups) == list(plan_with().groups)
    assert "start" not in str(plan)


def test_rules_must_agree_on_a_time_but_not_on_its_spelling():
    rules = {"a": {"match": "blocks", "start": "2ep"}, "b": {"match": "blocks.0", "start": "2.0 epochs"}}
    assert timings(plan_with(rules=rules))["blocks.0.norm1.bias"] == Timing(start="2ep")
    rules["b"]["start"] = "3ep"
    with pytest.raises(ConfigError, match=r"rules.a sets start=2ep.*rules.b sets start=3ep.*blocks.0"):
        plan_with(rules=rules)


def test_unfreeze_every_counts_the_levels_that_train():
    def periods(**keys):
        found = timings(plan_with("grouping=vit_layer_decay", unfreeze_every="1ep", layer_decay=1, **keys))
        names = ("head.bias", "blocks.1.norm1.bias", "blocks.0.norm1.bias", "pos_embed")
        return [found[name].unfreeze_periods for name in names if name in found]

    assert periods() == [0, 1, 2, 3]
    assert periods(freeze="blocks.1") == [0, 1, 2]
    assert periods(rules={"early": {"match": "blocks.0", "start": 0}}) == [0, 1, 0, 3]
    assert "3 x 1ep" in str(plan_with("grouping=vit_layer_decay", unfreeze_every="1ep"))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"unfreeze_every": "1ep"}, "needs levels.*grouping=layer_decay"),
        ({"rules": {"a": {"match": "head", "start": "soon"}}}, "rules.a.start=soon is not a duration"),
        ({"rules": {"a": {"match": "head", "start": 5, "freeze": True}}}, "has start, but freeze=true"),
    ],
)
def test_wrong_timing(keys, message):
    with pytest.raises(ConfigError, match=message):
        plan_with(**keys)


@pytest.mark.parametrize("keys", [{"freeze_norm_stats": True}, {"rules": {"a": {"match": "blocks", "start": 5}}}])
def test_a_grouping_alone_cannot_carry_stages(keys):
    grouping = hydra.utils.get_method(config()["grouping"]["_target_"])
    with pytest.raises(ConfigError, match=r"Use hydra_optim\.build"):
        grouping(small_vit(), lr=0.1, weight_decay=0.1, **keys)


def test_a_start_on_what_was_frozen_by_hand():
    model, cfg = small_vit(), config("+grouping.rules={a:{match:blocks,start:5}}")
    model.blocks[0].requires_grad_(False)
    with pytest.raises(ConfigError, match=r"blocks\.0.*would never start.*Remove your own freezing"):
        hydra_optim.plan(cfg, model)
    cfg["grouping"]["freeze"] = "blocks.0"  # as after `hydra_optim.freeze`
    assert timings(hydra_optim.plan(cfg, model))["blocks.1.norm1.bias"] == Timing(start=5)


def test_wd_mult_multiplies_and_keeps_exemptions():
    rules = {"a": {"match": "blocks", "wd_mult": 4}, "b": {"match": "blocks.1", "wd_mult": 0.5}}
    found = plan_with(rules=rules).to_dict()["tensors"]
    names = ("head.weight", "blocks.0.mlp.fc1.weight", "blocks.1.mlp.fc1.weight", "blocks.0.mlp.fc1.bias")
    assert [found[name]["weight_decay"] for name in names] == [0.05, 0.2, 0.1, 0]


def test_a_rule_can_be_added_and_changed_key_by_key():
    dotted = tensors(small_vit(), "+grouping.rules.head.match=head.*", "+grouping.rules.head.lr_mult=10")
    changed = tensors(small_vit(), "+grouping.rules={head:{match:head.*}}", "grouping.rules.head.lr_mult=10")
    assert dotted == changed
    assert dotted["head.weight"]["lr"] == 1e-2


def test_rules_compose_from_a_file(tmp_path):
    (tmp_path / "grouping").mkdir()
    (tmp_path / "grouping/mine.yaml").write_text(
        "defaults: [no_decay, _self_]\nrules:\n  a: {match: blocks, start: 2ep}\n"
    )
    overrides = f"hydra.searchpath=['file://{tmp_path}']", "grouping=mine", "grouping.rules.a.stop=500"
    assert timings(plan_with(*overrides))["blocks.0.norm1.bias"] == Timing(start="2ep", stop=500)
