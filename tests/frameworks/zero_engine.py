"""Checks against DeepSpeed's own engine. test_zero.py runs this on each rank, in a process of its own."""

import gc
import os
import sys
import warnings
from pathlib import Path

import deepspeed
import pytest
import timm.optim
import torch
import torch.distributed as dist
from torch import nn

import hydra_optim
from hydra_optim.errors import ConfigError, ConfigWarning
from tests.helpers import config

UPDATES = 12  # more than the patience of the pace check
DEPTHS = {"head": 0, "blocks.1": 1, "blocks.0": 2, "stem": 3}
SHARED = (
    *("grouping=layer_decay", "grouping.layer_decay=0.5", "schedule=linear"),
    *("optimizer.lr=0.01", "optimizer.weight_decay=0.05"),
)
ORACLES = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "sgd": lambda groups: torch.optim.SGD(groups, momentum=0.9),
    "lion": timm.optim.Lion,
}
BF16 = {"bf16": {"enabled": True}}


def start_deepspeed(rendezvous, rank, size):
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # or it would compile its own collectives
    gc.freeze()  # DeepSpeed collects garbage whenever it logs its memory
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=size)
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)


class Net(nn.Module):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__()
        self.stem = nn.Linear(3, 6)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6)) for _ in range(2))
        self.head = nn.Linear(6, 2)

    def forward(self, x):
        hidden = self.stem(x)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.head(hidden)


def ours(*overrides):
    return lambda net: hydra_optim.build(config(*SHARED, *overrides), net, total_steps=UPDATES)


def by_hand(name, before_step=None):
    def make(net):
        groups = []
        for part, depth in DEPTHS.items():
            named = dict(net.get_submodule(part).named_parameters())
            for kind, decay in (("weight", 0.05), ("bias", 0.0)):
                params = [value for key, value in named.items() if key.endswith(kind)]
                groups.append({"params": params, "lr": 0.01 * 0.5**depth, "weight_decay": decay})
        optimizer = ORACLES[name](groups)
        if before_step:
            optimizer.register_step_pre_hook(before_step)
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda update: 1 - update / UPDATES)

    return make


def settings(stage, **keys):
    # ZeRO 3 then splits a group in two, and keeps no parameter whole.
    zero = {"stage": stage, "sub_group_size": 30, "stage3_param_persistence_threshold": 0}
    zero.update(reduce_bucket_size=1000, allgather_bucket_size=1000)
    basics = {"train_micro_batch_size_per_gpu": 4, "zero_allow_untested_optimizer": True, "gradient_clipping": 0.0}
    return {**basics, "zero_optimization": zero, **keys}


def engine_of(make, stage, *, net=None, steps_scheduler=True, **keys):
    net = net or Net()
    optimizer, scheduler = make(net)
    given = {"optimizer": optimizer, "lr_scheduler": scheduler if steps_scheduler else None}
    return deepspeed.initialize(model=net, config=settings(stage, **keys), **given)[0]


def weights(engine):
    return {name: deepspeed.utils.safe_get_full_fp32_param(value).clone() for name, value in engine.named_parameters()}


def train(engine, updates=range(UPDATES)):
    for update in updates:
        x = torch.randn(4, 3, generator=torch.Generator().manual_seed(2 * update + dist.get_rank()))
        outputs = engine(x.to(next(engine.parameters()).dtype))
        engine.backward((outputs.float() - x[:, :2].sin()).square().mean())
        engine.step()
    return engine


def assert_same(engine, other, tolerance=1e-5):
    torch.testing.assert_close(weights(engine), weights(other), rtol=0, atol=tolerance)


def check_equals_torch_and_resumes():
    cases = [("adamw", stage, {}) for stage in (1, 2, 3)]
    cases += [("adam", 1, {}), ("sgd", 2, {"gradient_clipping": 0.1}), ("lion", 3, {}), ("adamw", 2, BF16)]
    cases += [("adamw", 1, {**BF16, "data_types": {"grad_accum_dtype": "fp32"}})]  # all groups in one step
    for number, (name, stage, keys) in enumerate(cases):
        print("case", name, stage, keys)
        make = ours(f"optimizer={name}")
        unbroken = train(engine_of(make, stage, **keys), range(7))
        unbroken.save_checkpoint(str(number))
        train(unbroken, range(7, UPDATES))
        assert_same(unbroken, train(engine_of(by_hand(name), stage, **keys)))
        resumed = engine_of(make, stage, **keys)
        resumed.load_checkpoint(str(number))
        assert_same(train(resumed, range(7, UPDATES)), unbroken, tolerance=0)


def check_elementwise_clip_and_penalty():
    @torch.no_grad()
    def clamp_and_penalise(optimizer, *_):
        for group in optimizer.param_groups:
            for partition in group["params"]:
                partition.grad.clamp_(-0.01, 0.01).add_(partition.sign(), alpha=0.02 * bool(group["weight_decay"]))

    make = ours("optimizer=sgd", "clip=value", "clip.max_value=0.01", "penalty=l1", "penalty.coeff=0.02")
    with pytest.warns(ConfigWarning, match="on top of weight decay"):
        engine = engine_of(make, 2)
    assert_same(train(engine), train(engine_of(by_hand("sgd", clamp_and_penalise), 2)))


def check_refusals():
    cases = {
        "clip=global_norm": "ZeRO.*gradient_clipping: 1 ",
        "clip=adaptive": "ZeRO.*clip Adaptive",
        "optimizer=lamb": "ZeRO.*Lamb",
        "optimizer=muon": "ZeRO.*Muon",
        "optimizer.ema_decay=0.5": "ZeRO.*ema_decay",
        "grouping.unfreeze_every=2": "DeepSpeed.*start and stop",
    }
    for stage in (2, 3):
        for override, message in cases.items():
            engine = engine_of(ours(override), stage)
            before = weights(engine)
            with pytest.raises(ConfigError, match=message):
                train(engine, [0])
            torch.testing.assert_close(weights(engine), before, rtol=0, atol=0)


def check_copies_without_zero():
    train(engine_of(ours("optimizer=lamb", "clip=global_norm"), 0, **BF16))
    for override, message in (("optimizer.ema_decay=0.5", "copies"), ("grouping.unfreeze_every=2", "start and stop")):
        with pytest.raises(ConfigError, match=message):
            train(engine_of(ours(override), 0, **BF16), [0])


def check_a_schedule_that_stands_still_is_named():
    with pytest.raises(ConfigError, match=r"made 10 updates without a scheduler\.step"):
        train(engine_of(ours(), 2, steps_scheduler=False))


def check_a_model_that_was_made_in_partitions():
    def made_in_partitions():
        with deepspeed.zero.Init(config_dict_or_path=settings(3)):
            return Net()

    def with_example(net):
        return hydra_optim.build(config(*SHARED), net, total_steps=UPDATES, example_inputs=torch.ones(4, 3))

    expected = train(engine_of(by_hand("adamw"), 3, net=made_in_partitions()), range(3))
    for make in (ours(), with_example):
        assert_same(train(engine_of(make, 3, net=made_in_partitions()), range(3)), expected)


def run_checks(names):
    """Run the functions called `check_...` among a module's `names`, or those that the command line gives."""
    folder, rank, size, *chosen = sys.argv[1:]
    os.chdir(folder)
    warnings.simplefilter("error", ConfigWarning)
    start_deepspeed(Path(folder, "rendezvous"), int(rank), int(size))
    for name in chosen or [name for name in names if name.startswith("check_")]:
        names[name]()
        print("passed", name, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    run_checks(globals())
