import hydra
import pytest
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from omegaconf import OmegaConf

import hydra_optim
from hydra_optim import ConfigError
from hydra_optim.config import compat
from hydra_optim.config.reader import GROUPS
from tests.commands import ROOT, python
from tests.helpers import EXACT, advance, assert_same_weights, build, config, net, options, settings


@pytest.mark.parametrize("group", GROUPS)
def test_each_schema_has_a_file_that_selects_it(group):
    files = [path.stem for path in (ROOT / "conf" / group).glob("*.yaml") if not path.stem.startswith("recipe_")]
    assert sorted(files) == sorted(options(group))
    for option in options(group):
        assert config(f"{group}={option}")[group]["_target_"].endswith(f".{option}")


def test_defaults():
    cfg = config()
    chosen = [cfg[group]["_target_"].rpartition(".")[2] for group in GROUPS]
    assert chosen == ["adamw", "no_decay", "cosine", "none", "none"]
    expected = {
        "adamw": (1e-3, 0.05),
        "adam": (1e-3, 0),
        "lamb": (1e-3, 0.01),
        "sgd": (0.1, 0),
        "nadam": (1e-3, 0),
    }
    for name, values in expected.items():
        node = config(f"optimizer={name}")["optimizer"]
        assert (node["lr"], node["weight_decay"]) == values


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.lr=fast", "optimizer.lr.*fast"),
        ("optimizer.wieght_decay=1", "optimizer.wieght_decay.*Did you mean weight_decay"),
        ("optimizer=adamww", "optimizer=adamww.*Did you mean adamw"),
        ("optimizer=AdamW", "Did you mean adamw"),
        ("grouping.layer_decay=0.5", "grouping.layer_decay is not a key"),
        ("+grouping.rules={a:{mach:x}}", "mach.*Did you mean match"),
        ("scheduler=poly", "scheduler"),
    ],
)
def test_wrong_types_and_keys_fail_when_composed(override, message):
    with pytest.raises(ConfigError, match=f"(?s){message}"):
        hydra_optim.compose([override])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optimizer.lr=-1", "optimizer.lr=-1.* at least 0"),
        ("optimizer.lr=nan", "optimizer.lr=nan"),
        ("optimizer.betas=[0.9]", "optimizer.betas=.*two values"),
        ("grouping=layer_decay grouping.layer_decay=75", "layer_decay=75.*0.75"),
        ("+optimizer.wieght_decay=0.1", "wieght_decay=0.1.*Did you mean weight_decay"),
        ("+clip.max_norm=1", "clip.max_norm=1 is not a key"),
        ("optimizer=sgd optimizer.nesterov=true optimizer.momentum=0", "nesterov=true needs momentum"),
        ("optimizer=timm optimizer.name=adampp", "adampp.*Did you mean adamp"),
        ("optimizer=timm +optimizer.args.beta=1", "args.beta.*Did you mean betas"),
        ("schedule.warmup=101", "warmup=101.*longer than the run"),
        ("schedule.warmup=100%", "leaves none"),
        ("schedule.warmup=1.0", "ambiguous"),
        ("schedule.warmup=2.5", "2.5ep"),
        ("schedule.warmup=5weeks", "not a duration"),
        ("schedule.min_lr=0.5", "above the peak"),
        ("schedule.interval=epok", "Did you mean epoch"),
        ("schedule=multistep schedule.milestones=[60,30]", "out of order"),
        ("schedule=multistep schedule.milestones=[3,6] schedule.warmup=1ep", "For epochs, write 30ep"),
        ("schedule=piecewise", "schedule.steps is empty"),
        ("schedule=step schedule.every=0.1%", "less than one update"),
        ("schedule=wsd schedule.warmup=90%", "only 10 follow"),
        ("optimizer=sgd schedule.final_weight_decay=0.4", "which is 0"),
        ("optimizer=adafactor schedule=cyclic schedule.cycle_momentum=true", "momentum or betas"),
        ("grouping.freeze=*", "Every parameter is frozen"),
        ("grouping=swin_layer_decay", "needs a Swin"),
        ("clip=global_norm clip.max_norm=0", "max_norm=0.* above 0"),
    ],
)
def test_wrong_values_fail_in_build(overrides, message):
    with pytest.raises(ConfigError, match=message):
        build(net(), *overrides.split())


def test_a_failed_build_leaves_nothing_frozen():
    model = net()
    with pytest.raises(ConfigError):
        build(model, "grouping.freeze=0", "schedule.warmup=200%")
    assert all(p.requires_grad for p in model.parameters())


def test_missing_groups_do_nothing_and_other_keys_are_ignored():
    cfg = OmegaConf.create({"optimizer": config()["optimizer"], "data": "${nowhere}", "seed": "???"})
    optimizer, scheduler = hydra_optim.build(cfg, net())
    scheduler.step()
    assert set(settings(optimizer).values()) == {(1e-3, 0.05)}


@pytest.mark.parametrize("name", ["scheduler", "lr_scheduler", "param_groups", "Schedule", "gruping"])
def test_a_near_miss_for_a_missing_group_is_an_error(name):
    with pytest.raises(ConfigError, match=f"has '{name}' but no"):
        hydra_optim.build({"optimizer": config()["optimizer"], name: {}}, net())
    assert hydra_optim.plan({**config(), name: {}}, net()).to_dict()["groups"]


@pytest.mark.parametrize("cfg", [{}, {"optimizer": "adamw"}, {"optimizer": {"lr": 1}}, ["optimizer=sgd"]])
def test_a_config_without_an_optimizer_node_is_refused(cfg):
    with pytest.raises(ConfigError):
        hydra_optim.build(cfg, net())


def test_a_plain_dict_gets_defaults_and_numbers_from_text():
    node = {"_target_": "hydra_optim.optimizers.options.adamw", "lr": "1e-4"}
    assert set(settings(hydra_optim.build({"optimizer": node}, net())[0]).values()) == {(1e-4, 0.05)}


def test_nodes_work_alone_under_instantiate():
    overrides = ["optimizer=sgd", "clip=global_norm", "penalty=l1", "schedule=poly", "grouping.freeze=0"]
    nodes = {group: compat.instantiate(node) for group, node in hydra_optim.compose(overrides).items()}
    by_hand, built = net(), net()
    groups = nodes["grouping"](by_hand, lr=0.1, weight_decay=0.0)
    optimizer = nodes["optimizer"](params=groups, clip=nodes["clip"], penalty=nodes["penalty"])
    pairs = [(optimizer, nodes["schedule"](optimizer=optimizer, total_steps=100)), build(built, *overrides)]
    for model, (optimizer, scheduler) in zip((by_hand, built), pairs, strict=True):
        advance(model, optimizer, scheduler, range(3))
    assert_same_weights(by_hand, built, **EXACT)
    assert not by_hand[0].weight.requires_grad


def test_a_factory_reports_a_key_that_bypassed_the_schema():
    with pytest.raises(ConfigError, match="Did you mean weight_decay"):
        compat.instantiate(hydra_optim.compose(["+optimizer.wieght_decay=1"]).optimizer)(net().parameters())


@pytest.mark.parametrize("group", GROUPS)
def test_a_group_that_an_empty_yaml_key_has_erased_is_an_error(group):
    chosen = hydra_optim.compose(["schedule=poly", "clip=global_norm"])
    cfg = OmegaConf.merge(OmegaConf.to_container(chosen), OmegaConf.create(f"{group}:\n  # lr: 0.1\n"))
    with pytest.raises(ConfigError, match=f"a line '{group}:' with nothing under it"):
        hydra_optim.build(cfg, net(), total_steps=10)


def test_a_group_that_python_code_leaves_at_none_does_nothing():
    cfg = {"optimizer": hydra_optim.compose(["optimizer.lr=0.5"]).optimizer, "schedule": None}
    assert hydra_optim.build(cfg, net(), total_steps=10)[1].lrs_at(9) == [0.5]


def test_compose_leaves_a_running_app_as_it_was(tmp_path, monkeypatch):
    Plugins.instance()
    monkeypatch.delitem(Singleton._instances, Plugins)  # other tests' apps have registered our groups
    (tmp_path / "mine.yaml").write_text("optimizer: adam\n")
    version = {key: value for key, value in compat.main_arguments().items() if key == "version_base"}
    hydra_optim.compose()
    assert not GlobalHydra.instance().is_initialized()
    with hydra.initialize_config_dir(str(tmp_path), job_name="mine", **version):
        theirs = GlobalHydra.instance().hydra
        assert hydra_optim.compose(["optimizer=sgd"]).optimizer.momentum == 0.9
        assert GlobalHydra.instance().hydra is theirs
        assert JobRuntime.instance().get("name") == "mine"
        assert hydra.compose("mine", ["optimizer=other"]) == {"optimizer": "other"}


def test_importing_and_composing_load_no_torch():
    code = "import sys, hydra_optim as h; h.register(); h.compose(['recipe=swin']); sys.exit('torch' in sys.modules)"
    assert python("-W", "error::UserWarning", "-c", code).returncode == 0
