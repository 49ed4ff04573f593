import copy
import io
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import hydra_optim
from hydra_optim import ConfigError, api
from hydra_optim.config.reader import Options
from hydra_optim.errors import ConfigWarning
from hydra_optim.schedules.timing import Stage
from tests import manual
from tests.helpers import EXACT, assert_same_weights, config
from tests.stages.models import OVERRIDES, PER_EPOCH, TOTAL, Net, batch, loss_of, train, train_by_hand

pytestmark = pytest.mark.quick

CLOSE = {"rtol": 1e-4, "atol": 1e-6}


def staged(rules=None, **grouping):
    cfg = config(*OVERRIDES)
    cfg["grouping"].update(grouping)
    if rules is not None:
        cfg["grouping"]["rules"] = rules
    return cfg


def start(cfg=None, model=None, total=TOTAL):
    model = model or Net()
    return model, *hydra_optim.build(cfg or staged(), model, total_steps=total, steps_per_epoch=PER_EPOCH)


def flags(model):
    return [parameter.requires_grad for parameter in model.parameters()]


def moves_its_statistics(model, layer):
    before = layer.running_mean.clone()
    model.train()(batch(0)[0])
    return not torch.equal(before, layer.running_mean)


@pytest.fixture(scope="module")
def unbroken():
    train(*(run := start()), range(TOTAL))
    return run[0]


def test_stages_equal_a_loop_that_flips_requires_grad(unbroken):
    assert_same_weights(unbroken, train_by_hand(Net()), **CLOSE)


@pytest.mark.parametrize("seed", range(6))
def test_random_stages_equal_the_loop(seed):
    draw = random.Random(seed)
    spans = {
        name: (*sorted(draw.sample(range(TOTAL + 1), 2)), draw.randrange(2))
        for name in ("stem", "blocks.0", "blocks.1")
    }
    rules = {
        f"rule_{at}": {"match": name, **dict(zip(("start", "stop", "warmup"), span, strict=True))}
        for at, (name, span) in enumerate(spans.items())
    }
    train(*(run := start(staged(rules, freeze_norm_stats=seed % 2 == 0))), range(TOTAL))
    by_hand = train_by_hand(Net(), {**spans, "head": (0, TOTAL, 0)}, keep_stats=seed % 2 == 0)
    assert_same_weights(run[0], by_hand, **CLOSE)


def test_the_manuals_example():
    made = manual.run("stages.md", "probe")
    model, state = made["model"], made["optimizer"].state
    assert (state[model.fc.weight]["step"], state[model.bn1.weight]["step"], model.bn1.num_batches_tracked) == (8, 4, 4)


def test_unfreezing_one_level_at_a_time():
    cfg = staged()
    cfg["grouping"] = {**config("grouping=layer_decay")["grouping"], "layer_decay": 1, "unfreeze_every": "0.6ep"}
    model, optimizer, scheduler = start(cfg)
    first_change = {}
    for t in range(TOTAL):
        before = copy.deepcopy(model.state_dict())
        train(model, optimizer, scheduler, [t])
        for name, parameter in model.named_parameters():
            if not torch.equal(parameter, before[name]):
                first_change.setdefault(name, t)
    names = "head.weight", "blocks.1.fc.weight", "blocks.0.fc.bias", "stem.weight"
    assert [first_change[name] for name in names] == [0, 2, 5, 7]  # multiples of 2.4, each rounded


def test_a_waiting_parameter_costs_no_backward_pass_and_no_state():
    model, optimizer, scheduler = start()
    train(model, optimizer, scheduler, range(3))
    assert not model.stem(batch(0)[0]).requires_grad
    assert model.stem.weight not in optimizer.state and model.head.weight in optimizer.state


def test_a_waiting_parameter_stays_put_if_the_user_turns_its_gradient_on():
    model, optimizer, scheduler = start()
    for t in range(TOTAL):
        model.requires_grad_(True)
        optimizer.step(lambda t=t: loss_of(model, t).backward())
        scheduler.step(), optimizer.zero_grad(set_to_none=False)
    assert_same_weights(model, train_by_hand(Net()), **CLOSE)


def test_the_scheduler_tells_each_groups_stage_and_curve():
    _, optimizer, scheduler = start()
    at = {group["param_names"][0]: index for index, group in enumerate(optimizer.param_groups)}
    late, early = at["stem.weight"], at["blocks.1.fc.weight"]
    assert (scheduler.stages[late], scheduler.stages[early]) == (Stage(4, None, 2), Stage(0, 9, 0))
    assert [scheduler.lrs_at(t)[late] * 1200 for t in (3, 4, 5, 6)] == pytest.approx([0, 0, 3.5, 6])
    assert [scheduler.weight_decays_at(t)[early] for t in (8, 9)] == [0.05, 0]
    assert scheduler.has_stages and not start(staged({}))[2].has_stages


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)])
@pytest.mark.parametrize("stop", [3, 4, 5, 9, 10])
def test_resuming_around_a_transition_is_exact(unbroken, stop, order):
    train(*(first := start()), range(stop))
    torch.save([part.state_dict() for part in first], file := io.BytesIO())
    states, second = torch.load(io.BytesIO(file.getvalue())), start()
    for at in order:
        second[at].load_state_dict(states[at])
    train(*second, range(stop, TOTAL))
    assert_same_weights(second[0], unbroken, **EXACT)


@pytest.mark.parametrize(
    ("option", "dtype"),
    [("lamb", torch.bfloat16), ("muon", torch.float32), ("sgd", torch.float32), ("lion", torch.bfloat16)],
)
def test_other_optimizers_wait_and_resume_exactly(option, dtype):
    def begin():
        model = Net().to(dtype)
        model.register_forward_pre_hook(lambda _, inputs: inputs[0].to(dtype))
        return start(config(f"optimizer={option}", *OVERRIDES), model)

    first, second = begin(), begin()
    train(*first, range(4))
    assert torch.equal(first[0].stem.weight, second[0].stem.weight)
    for theirs, mine in zip(first, second, strict=True):
        mine.load_state_dict(copy.deepcopy(theirs.state_dict()))
    train(*first, range(4, TOTAL)), train(*second, range(4, TOTAL))
    assert_same_weights(first[0], second[0], **EXACT)
    assert not torch.equal(first[0].stem.weight, Net().to(dtype).stem.weight)


def test_rolling_back_to_before_a_start_is_exact(unbroken):
    train(*(run := start()), range(2))
    states = copy.deepcopy([part.state_dict() for part in run])
    train(*run, range(2, 10))
    for part, state in zip(run, states, strict=True):
        part.load_state_dict(state)
    train(*run, range(2, TOTAL))
    assert_same_weights(run[0], unbroken, **EXACT)


def test_a_copy_of_a_run_goes_on_alone(unbroken):
    train(*(run := start()), range(2))
    train(*(twin := copy.deepcopy(run)), range(2, TOTAL))
    assert_same_weights(twin[0], unbroken, **EXACT)
    assert not run[0].stem.weight.requires_grad and not moves_its_statistics(run[0], run[0].blocks[0].norm)


def test_resuming_with_another_start_says_so():
    first, second = (start(staged({"late": {"match": "stem", "start": time}})) for time in (4, 6))
    train(*first, range(5))
    with pytest.warns(ConfigWarning, match="config wins: start 4 -> 6 in"):
        second[2].load_state_dict(first[2].state_dict())
    assert not second[0].stem.weight.requires_grad


@pytest.mark.parametrize("copied", [False, True])
def test_a_second_build_does_not_take_waiting_parameters_for_frozen(unbroken, copied):
    model = start()[0]
    model = copy.deepcopy(model) if copied else model
    waiting = flags(model)
    assert hydra_optim.plan(staged(), model).to_dict() == hydra_optim.plan(staged(), Net()).to_dict()
    assert flags(model) == waiting
    train(*start(model=model), range(TOTAL))
    assert_same_weights(model, unbroken, **EXACT)
    start(staged({}), model)
    assert all(flags(model)) and moves_its_statistics(model, model.blocks[1].norm)


def test_a_trial_optimizer_trains_every_stage_and_leaves_the_model_as_it_was():
    model = start()[0]
    waiting = flags(model)
    cfg = staged({"late": {"match": "stem", "start": 4}}, freeze=["blocks.1"])
    builder = api.Builder(Options.read(cfg), model, None, None)
    with builder.trial_optimizer(model) as optimizer:
        assert {group["lr"] for group in optimizer.param_groups} == {0.01}
        assert [moves_its_statistics(model, block.norm) for block in model.blocks] == [True, False]
        assert 0 in builder.build_scheduler(optimizer, TOTAL, PER_EPOCH).get_last_lr()
        assert model.stem.weight.requires_grad and not model.blocks[1].fc.weight.requires_grad
    assert flags(model) == waiting
    assert [moves_its_statistics(model, block.norm) for block in model.blocks] == [False, True]


def test_frozen_norm_layers_keep_their_statistics_under_any_scheduler():
    model = Net()
    model.blocks[0].norm = nn.BatchNorm1d(6, affine=False)  # follows its block
    model.head = nn.Sequential(nn.BatchNorm1d(6, affine=False), model.head)  # follows the head, as in MAE's probe
    cfg = staged({}, freeze=["stem", "blocks"])
    cfg["schedule"] = {"_target_": "torch.optim.lr_scheduler.StepLR", "step_size": 1}
    start(cfg, model)
    layers = model.blocks[0].norm, model.blocks[1].norm, model.head[0]
    assert [moves_its_statistics(model, layer) for layer in layers] == [False, False, True]
    with pytest.raises(ValueError, match="expected 2D or 3D"):
        layers[0](torch.ones(1))
    assert all(layer.training for layer in layers)


def test_a_compiled_model_follows_the_stages(unbroken):
    model, optimizer, scheduler = start()
    train(torch.compile(model, backend="aot_eager", fullgraph=True), optimizer, scheduler, range(TOTAL))
    assert_same_weights(model, unbroken, **CLOSE)


@pytest.mark.parametrize(
    ("rules", "total", "message"),
    [
        ({"a": {"match": "stem", "start": "4ep"}}, 12, "rules.a.start=4ep is update 16, and the run ends after 12"),
        ({"a": {"match": "stem", "start": "100%"}}, 12, "stem.weight would never train"),
        ({"a": {"match": "stem", "start": "2ep", "stop": 5}}, 12, "stop=5 is update 5, and .*start=2ep is update 8"),
        ({"a": {"match": "stem", "stop": 0}}, 12, "would never train"),
        ({"a": {"match": "stem", "start": 2}, "b": {"match": "*.weight", "start": 3}}, 12, "stem.weight"),
        ({"a": {"match": "stem", "start": 8, "warmup": 5}}, 12, "never reaches its learning rate"),
        ({"a": {"match": "*", "start": 2}}, 12, "Nothing trains from update 0 until update 2"),
        (
            {"a": {"match": "*.bias", "stop": 3}, "b": {"match": "*.weight", "start": 5}},
            12,
            "from update 3 until update 5",
        ),
        ({"a": {"match": "*", "stop": 8}}, 12, "Nothing trains from update 8 until the end"),
        ({"a": {"match": "*", "stop": 8}}, None, "If the run ends by then, pass total_steps"),
        ({"a": {"match": "stem", "start": "50%"}}, None, "rules.a.start=50% needs the length of the run"),
    ],
)
def test_bad_stages_are_named_and_leave_the_model_as_it_was(rules, total, message):
    cfg = staged(rules)
    cfg["schedule"] = config("schedule=constant")["schedule"]
    model = start()[0]
    waiting = flags(model)
    with pytest.raises(ConfigError, match=message):
        start(cfg, model, total)
    assert flags(model) == waiting and not moves_its_statistics(model, model.blocks[0].norm)


def test_stages_refuse_a_users_own_scheduler():
    cfg = staged()
    cfg["schedule"] = {"_target_": "torch.optim.lr_scheduler.StepLR", "step_size": 1}
    with pytest.raises(ConfigError, match="only our schedules carry out"):
        start(cfg)


def test_skipped_updates_need_no_scheduler_step(unbroken):
    model, optimizer, scheduler = start()
    for _ in range(15):
        model.head.weight.grad = torch.full_like(model.head.weight, torch.inf)
        optimizer.step(), optimizer.zero_grad()
    train(model, optimizer, scheduler, range(TOTAL))
    assert_same_weights(model, unbroken, **EXACT)


def test_a_ddp_that_would_miss_late_parameters_is_refused(request):
    model, optimizer, scheduler = start()
    assert not dist.is_initialized()
    request.getfixturevalue("one_rank")
    wrapped = DistributedDataParallel(model)
    with pytest.raises(ConfigError, match="Call build after init_process_group"):
        train(wrapped, optimizer, scheduler, [0])
    with pytest.raises(ConfigError, match=r"Call hydra_optim.freeze\(cfg, model\) before wrapping"):
        start(model=wrapped)


def test_a_second_build_under_ddp_gives_gradients_back(one_rank):
    wrapped = start(model=DistributedDataParallel(model := Net()))[0]
    loss_of(wrapped, 0).backward()
    assert not model.stem.weight.grad.any()
    start(staged({}), wrapped)
    loss_of(wrapped, 0).backward()
    assert model.stem.weight.grad.any()


def test_a_stop_after_the_end_warns():
    with pytest.warns(ConfigWarning, match="the run ends at update 12"):
        start(staged({"a": {"match": "stem", "stop": 20}}))


def test_resuming_without_the_schedulers_state_is_refused_until_the_user_seeks():
    first, second = start(), start()
    train(*first, range(TOTAL - 1))
    second[1].load_state_dict(first[1].state_dict())
    with pytest.raises(ConfigError, match="load the scheduler's state too"):
        train(*second, range(1))
    second[2].seek(0)
    train(*second, range(1))
    assert torch.equal(second[0].stem.weight, Net().stem.weight)


def test_a_start_that_was_moved_before_the_checkpoint_begins_with_fresh_state():
    first, second = (start(staged({"late": {"match": "stem", "start": time}})) for time in (8, 2))
    train(*first, range(5))
    second[1].load_state_dict(first[1].state_dict())
    with pytest.warns(ConfigWarning, match="start 8 -> 2"):
        second[2].load_state_dict(first[2].state_dict())
    train(*second, [5])
    assert second[1].state[second[0].stem.weight]["step"] == 1


class Checkpointed(Net):
    def __init__(self, reentrant):
        super().__init__(batch_norm=False)
        self.reentrant = reentrant

    def forward(self, x):
        return self.head(checkpoint(self.blocks, self.stem(x), use_reentrant=self.reentrant))


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize(
    ("rules", "spans"),
    [
        (
            {"a": {"match": "blocks", "start": 2}, "b": {"match": "stem", "start": 9}},
            {"stem": (9, TOTAL, 0), "blocks": (2, TOTAL, 0)},
        ),
        ({"a": {"match": "stem", "start": 6}}, {"stem": (6, TOTAL, 0), "blocks": (0, TOTAL, 0)}),
        ({"a": {"match": "stem", "stop": 6}}, {"stem": (0, 6, 0), "blocks": (0, TOTAL, 0)}),
    ],
    ids=["the blocks start first", "their input waits", "their input stops"],
)
def test_blocks_that_reentrant_checkpointing_cuts_off_are_named(rules, spans):
    with pytest.raises(ConfigError, match=r"blocks.0.fc.weight.* get no gradients.*use_reentrant=False"):
        train(*start(staged(rules), Checkpointed(reentrant=True)), range(TOTAL))
    train(*(run := start(staged(rules), Checkpointed(reentrant=False))), range(TOTAL))
    assert_same_weights(run[0], train_by_hand(Net(batch_norm=False), {**spans, "head": (0, TOTAL, 0)}), **CLOSE)


def test_a_stage_that_a_stale_compiled_graph_leaves_out_is_named():
    """torch 2.9 keeps running the graph that it compiled while the stage waited."""
    model = Net()
    model.blocks[0].register_forward_hook(lambda _module, _inputs, output: output.detach())
    with pytest.raises(ConfigError, match=r"stem.weight.* get no gradients.*torch.compile"):
        train(*start(staged({"a": {"match": ["stem", "blocks.0"], "start": 4}}), model), range(TOTAL))


def test_a_small_unused_layer_in_a_stage_is_no_error():
    model = Net()
    model.pooler = nn.Linear(2, 2)
    train(*start(staged({"a": {"match": ["stem", "pooler"], "start": 1}}), model), range(TOTAL))
    assert not torch.equal(model.stem.weight, Net().stem.weight)


def test_a_second_build_leaves_no_mark_on_the_model():
    model = start()[0]
    start(staged({}, freeze_norm_stats=False), model)
    for module, twin in zip(model.modules(), Net().modules(), strict=True):
        assert vars(module).keys() == vars(twin).keys() and not module._forward_hooks
