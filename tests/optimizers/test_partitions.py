"""Flat partitions in the groups, from a stand-in for ZeRO. tests/frameworks/test_zero.py has the real one."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.utils import parameters_to_vector

from hydra_optim import ConfigError
from hydra_optim.config.reader import Options
from tests.helpers import advance, assert_same_weights, build, config, give_gradients, net

RATES = ("+grouping.rules.stem={match:'0.*',lr_mult:0.5}", "schedule=linear", "optimizer.lr=0.01")


class Zero:
    """Stages 1 and 2 show the optimizer one group at a time. Stage 3 shows all, and empties the others."""

    def __init__(self, optimizer, stage):
        self.optimizer, self.stage = optimizer, stage
        self.members = [group["params"] for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            group["params"] = [parameters_to_vector(group["params"]).detach().requires_grad_()]

    def step(self):
        groups = self.optimizer.param_groups
        partitions = [group["params"][0] for group in groups]
        for group, partition, members in zip(groups, partitions, self.members, strict=True):
            partition.data.copy_(parameters_to_vector(members))
            partition.grad = parameters_to_vector(member.grad for member in members)
            if self.stage == 3:
                for other in groups:
                    other["params"] = [partition] if other is group else []
            else:
                self.optimizer.param_groups = [group]
            self.optimizer.step()
            self.optimizer.param_groups, partition.grad = groups, None
            nn.utils.vector_to_parameters(partition.detach().clone(), members)
        for group, partition in zip(groups, partitions, strict=True):
            group["params"] = [partition]

    def zero_grad(self):
        pass


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(
    "overrides",
    [
        ["optimizer=adamw", "+grouping.rules.slow={match:'5.*',warmup:20}"],
        ["optimizer=sgd", "clip=value", "clip.max_value=0.5"],
        ["optimizer=rmsprop"],
    ],
    ids=lambda overrides: overrides[0],
)
def test_what_treats_each_element_alone_is_right_and_resumes(stage, overrides):
    expected, model = net(), net()
    advance(expected, *build(expected, *RATES, *overrides, total=30), range(30))
    saved = None
    for updates in (range(3), range(3, 30)):
        optimizer, scheduler = build(model, *RATES, *overrides, total=30)
        zero = Zero(optimizer, stage)
        if saved:
            optimizer.load_state_dict(saved[0]), scheduler.load_state_dict(saved[1])
        advance(model, zero, scheduler, updates)
        saved = optimizer.state_dict(), scheduler.state_dict()
    assert_same_weights(model, expected)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["clip=global_norm", "clip.max_norm=0.5"], "gradient_clipping: 0.5"),
        (["clip=norm"], "clip Norm"),
        (["optimizer=sgd", "penalty=l1"], "can't spare the exempt"),
        (["optimizer=lamb", "optimizer.ema_decay=0.5"], "Lamb.*ema_decay"),
        (["optimizer=adafactor"], "Adafactor"),
        (["optimizer=timm", "optimizer.name=clion"], "Lion isn't known"),
        (["+grouping.rules.late={match:'3.*',start:2}"], "start and stop"),
    ],
)
def test_the_rest_is_refused_before_any_update(overrides, message):
    model = net()
    optimizer, _ = build(model, *RATES, *overrides)
    zero = Zero(optimizer, 2)
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    with pytest.raises(ConfigError, match=f"DeepSpeed.*{message}"):
        zero.step()
    assert_same_weights(model, net(), rtol=0, atol=0)


def test_a_penalty_is_refused_at_the_first_group_if_a_later_one_is_partly_exempt():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2))
    groups = [{"params": [model[0].weight]}, {"params": list(model[1].parameters()), "param_exempt": [False, True]}]
    options = Options.read(config("optimizer=sgd", "penalty=l2"))
    zero, before = Zero(options.optimizer.build(groups, penalty=options.penalty.build()), 2), copy.deepcopy(model)
    give_gradients(model, 0)
    with pytest.raises(ConfigError, match="can't spare the exempt"):
        zero.step()
    assert_same_weights(model, before, rtol=0, atol=0)


def test_a_schedule_that_stands_still_is_counted_in_updates_and_not_in_partitions():
    model = net()
    zero = Zero(build(model, *RATES)[0], 2)
    advance(model, zero, None, range(10))
    with pytest.raises(ConfigError, match="made 10 updates without"):
        advance(model, zero, None, [10])


def test_the_partitions_of_other_groups_are_not_loaded():
    saved, regrouped = build(net(), *RATES)[0], build(net())[0]
    Zero(saved, 2), Zero(regrouped, 2)
    with pytest.raises(ConfigError, match="partitions of other parameter groups"):
        regrouped.load_state_dict(saved.state_dict())


def test_plain_vectors_that_a_user_trains_are_no_partitions():
    vector = torch.zeros(4, requires_grad=True)
    options = Options.read(config("optimizer=sgd", "clip=global_norm"))
    optimizer = options.optimizer.build([vector], options.clip.build())
    vector.grad = torch.ones(4)
    optimizer.step()
    assert vector.tolist() == pytest.approx([-0.05] * 4)


@pytest.mark.filterwarnings("ignore:FSDP is switching", "ignore::FutureWarning")
@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_after_build_is_refused(one_rank, use_orig_params):
    model = net()
    optimizer, _ = build(model)
    wrapped = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=use_orig_params)
    wrapped(torch.ones(2, 3, 4, 4)).sum().backward()
    with pytest.raises(ConfigError, match=r"FSDP1.*fully_shard"):
        optimizer.step()
    assert not optimizer.state
