"""Other people's optimizers under `_target_`: each works as it does alone, with our clip, or is refused by name."""

import copy
import pickle
import pkgutil
import random

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

from hydra_optim import ConfigError
from tests.helpers import EXACT, advance, assert_same_weights, give_gradients
from tests.optimizers.support import build, build_foreign, through_a_file

CLIP = "clip=global_norm", "grouping=none"


def wide(dtype=torch.float32):
    """Large enough for the 8-bit optimizers to quantise its state."""
    torch.manual_seed(0)
    return nn.Linear(64, 64).to(dtype)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "target", ["schedulefree.AdamWScheduleFree", "bitsandbytes.optim.AdamW8bit", "torchao.optim.AdamW8bit"]
)
def test_it_trains_and_resumes_as_it_does_alone(target, dtype):
    keys = {"lr": 2**-6, "weight_decay": 0.1}
    alone = wide(dtype).float()
    theirs = pkgutil.resolve_name(target)(alone.parameters(), **keys)

    def start():
        model = wide(dtype)
        return model, *build_foreign(model, target, *CLIP, "clip.max_norm=1e6", **keys)

    def switch(mode, *optimizers):
        for optimizer in optimizers if "schedulefree" in target else ():
            getattr(optimizer, mode)()

    first, second = start(), start()
    switch("train", theirs, first[1])
    with torch.compiler.set_stance("force_eager"):  # torchao would compile its step
        advance(alone, theirs, None, range(2)), advance(*first, range(2))
        switch("eval", theirs, first[1])
        torch.testing.assert_close(first[0].weight, alone.weight.to(dtype), **EXACT)
        for saved, fresh in zip(first, second, strict=True):
            fresh.load_state_dict(through_a_file(saved.state_dict()))
        switch("train", theirs, second[1])
        advance(alone, theirs, None, range(2, 4)), advance(*second, range(2, 4))
    torch.testing.assert_close(second[1].master_weight(second[0].weight), alone.weight, **EXACT)


def test_the_schedule_reaches_a_learning_rate_that_the_optimizer_keeps_as_a_tensor():
    optimizer, scheduler = build_foreign(wide(), "torchao.optim.AdamW8bit", "schedule=linear", lr=0.5)
    scheduler.step()
    assert optimizer.param_groups[0]["lr"].item() == pytest.approx(0.495)


class Sam(torch.optim.Optimizer):
    """Sharpness-aware minimisation over SGD with momentum, with the interface that is common for it."""

    def __init__(self, params, lr=0.1, rho=0.05):
        super().__init__(params, {"lr": lr, "rho": rho})
        self.base = torch.optim.SGD(self.param_groups, lr=lr, momentum=0.5)
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def climb(self):
        params = [p for group in self.param_groups for p in group["params"]]
        norm = torch.cat([p.grad.flatten() for p in params]).norm()
        for p in params:
            self.state[p]["origin"] = p.clone()
            p.add_(p.grad * self.defaults["rho"] / norm)
        self.zero_grad()

    @torch.no_grad()
    def descend(self):
        for p, state in self.state.items():
            p.copy_(state["origin"])
        self.base.step()

    def step(self, closure):
        loss = closure()
        self.climb()
        closure()
        self.descend()
        return loss


class TwoStepSam(Sam):
    first_step, second_step = Sam.climb, Sam.descend

    def step(self, closure=None):
        self.first_step()
        closure()
        self.second_step()


@pytest.mark.parametrize(("name", "loop"), [("Sam", "closure"), ("TwoStepSam", "both"), ("TwoStepSam", "two steps")])
def test_sam_updates_with_the_clipped_second_gradient(name, loop):
    def backward(model):
        model.zero_grad()
        loss = model(torch.ones(64)).square().sum()
        loss.backward()
        return loss

    model, twin = wide(), wide()
    optimizer, _ = build_foreign(model, f"{__name__}.{name}", *CLIP, "clip.max_norm=0.01")
    oracle = Sam(twin.parameters())
    for _ in range(3):
        if loop == "closure":
            assert optimizer.step(lambda: backward(model)).item() == pytest.approx(backward(twin).item(), rel=1e-4)
        elif loop == "both":
            backward(model), optimizer.step(lambda: backward(model))
        else:
            backward(model), optimizer.first_step(), backward(model), optimizer.second_step()
        backward(twin), oracle.climb(), backward(twin)
        clip_grad_norm_(twin.parameters(), 0.01)
        oracle.descend()
    assert_same_weights(model, twin, rtol=0, atol=1e-7)
    assert (model.weight - wide().weight).norm().item() == pytest.approx(0.1 * 0.01 * (1 + 1.5 + 1.75), rel=0.02)


def test_sam_moves_back_when_its_second_gradient_is_not_finite():
    optimizer, _ = build_foreign(model := wide(), f"{__name__}.TwoStepSam", *CLIP)
    give_gradients(model, 0), optimizer.first_step()
    give_gradients(model, 1, torch.nan), optimizer.second_step()
    assert_same_weights(model, wide(), **EXACT)


def test_sam_on_masters_is_refused_by_name():
    with pytest.raises(ConfigError, match=r"TwoStepSam runs the model again.*master_weights=false"):
        build_foreign(wide(torch.bfloat16), f"{__name__}.TwoStepSam")
    optimizer, _ = build_foreign(model := wide(torch.bfloat16), f"{__name__}.Sam")
    with pytest.raises(ConfigError, match="Sam runs the model again"):
        optimizer.step(lambda: give_gradients(model, 0))
    assert_same_weights(model, wide(torch.bfloat16), **EXACT)


@pytest.mark.parametrize("target", ["torch.optim.Adagrad", "timm.optim.Lion"])
def test_an_ordinary_optimizers_closure_runs_once_and_is_clipped(target):
    model, twin, calls = wide(), wide(), []
    optimizer, _ = build_foreign(model, target, *CLIP, lr=0.1)
    assert optimizer.step(lambda: calls.append(give_gradients(model, 0)) or 7) == 7
    give_gradients(twin, 0)
    clip_grad_norm_(twin.parameters(), 1)
    pkgutil.resolve_name(target)(twin.parameters(), lr=0.1).step()
    assert len(calls) == 1
    assert_same_weights(model, twin)


class SharingSam(TwoStepSam):
    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.base.param_groups = self.param_groups


def test_a_wrapped_optimizer_follows_the_schedule_after_loading():
    optimizer, scheduler = build_foreign(wide(), f"{__name__}.SharingSam", "schedule=linear")
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    scheduler.step()
    assert optimizer.base.param_groups[0]["lr"] == pytest.approx(0.099)


class KeepsItsOwnList(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})
        self.inner = torch.optim.SGD([dict(group) for group in self.param_groups])

    def step(self):
        self.inner.step()


def test_an_optimizer_that_bypasses_the_masters_is_refused_by_name():
    model = wide(torch.bfloat16)
    with pytest.raises(ConfigError, match="KeepsItsOwnList updates a list of parameters of its own"):
        advance(model, *build_foreign(model, f"{__name__}.KeepsItsOwnList"), [0])


class PassesKeysOn(torch.optim.AdamW):
    def __init__(self, params, lr=1e-3, **keys):
        super().__init__(params, lr=lr, **keys)


def test_a_weight_decay_that_the_signature_hides_is_an_error():
    with pytest.raises(ConfigError, match=r"weight decay of 0.01 that its signature doesn't show"):
        build_foreign(wide(), f"{__name__}.PassesKeysOn")
    optimizer, _ = build_foreign(wide(), f"{__name__}.PassesKeysOn", weight_decay=0.01)
    assert optimizer.param_groups[0]["weight_decay"] == 0.01


def test_the_inner_optimizer_holds_the_masters_and_only_its_own_state():
    optimizer, scheduler = build_foreign(
        model := wide(torch.bfloat16), "torch.optim.Adamax", "schedule=linear", ema_decay=0.9
    )
    advance(model, optimizer, scheduler, range(2))
    inner, master = optimizer.algorithm, optimizer.master_weight(model.weight)
    assert inner.param_groups[0]["params"][0] is master and master.dtype == torch.float32
    assert optimizer.param_groups[0]["params"][0] is model.weight
    assert inner.param_groups[0]["lr"] == optimizer.param_groups[0]["lr"] == pytest.approx(0.002 * 0.98)
    assert set(inner.state[master]) == {"step", "exp_avg", "exp_inf"}
    assert set(optimizer.state[model.weight]) == {"step", "exp_avg", "exp_inf", "master", "weight_average"}
    assert len(inner.state_dict()["state"]) == 2
    inner.param_groups[0]["lr"] = 0.5  # as a scheduler does that was given the inner optimizer
    assert optimizer.param_groups[0]["lr"] == 0.5
    with pytest.raises(ValueError, match="more than one parameter group"):
        optimizer.add_param_group({"params": [model.weight]})


class ReplacesItsState(torch.optim.Optimizer):
    """Momentum, by an optimizer that knows new parameters by their absence, and makes a new dict in each step."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                self.state[p] = {"sum": self.state[p]["sum"] + p.grad if p in self.state else p.grad.clone()}
                p.data -= group["lr"] * self.state[p]["sum"]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("target", ["torch.optim.Adagrad", f"{__name__}.ReplacesItsState"])
def test_whatever_is_done_between_steps_it_stays_the_plain_optimizer_on_fp32_weights(target, seed):
    draw = random.Random(seed)
    model = wide(draw.choice([torch.float32, torch.bfloat16]))
    twin, keys = copy.deepcopy(model).float(), draw.choice([{}, {"ema_decay": 0.5}])
    optimizer, _ = build_foreign(model, target, "grouping=none", lr=0.1, **keys)
    oracle = pkgutil.resolve_name(target)(twin.parameters(), lr=0.1)
    for step in range(8):
        advance(model, optimizer, None, [step]), advance(twin, oracle, None, [step])
        action = draw.choice(["load", "load anew", "pickle", "offload", "rate", "scale state", "nothing"])
        if action == "load":
            optimizer.load_state_dict(optimizer.state_dict())
        elif action == "load anew":
            saved = through_a_file(optimizer.state_dict())
            optimizer, _ = build_foreign(model, target, "grouping=none", lr=0.1, **keys)
            optimizer.load_state_dict(saved)
        elif action == "pickle":
            model, optimizer = pickle.loads(pickle.dumps((model, optimizer)))
        elif action == "offload":
            for state in optimizer.state.values():
                state.update({key: value.clone() for key, value in state.items()})
        elif action == "rate":
            optimizer.param_groups[0]["lr"] = oracle.param_groups[0]["lr"] = draw.random()
        elif action == "scale state":
            for stepped, bias in ((optimizer, model.bias), (oracle, twin.bias)):
                stepped.state[bias] = {**stepped.state[bias], "sum": stepped.state[bias]["sum"] * 2}
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(optimizer.master_weight(ours), theirs, **EXACT)
        torch.testing.assert_close(optimizer.state[ours]["sum"], oracle.state[theirs]["sum"], **EXACT)


def test_the_inner_optimizers_own_hooks_run():
    optimizer, scheduler = build(model := wide(), "optimizer=rmsprop")
    calls = []
    optimizer.algorithm.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.algorithm.register_step_post_hook(lambda *_: calls.append("after"))
    advance(model, optimizer, scheduler, [0])
    assert calls == ["before", "after"]
