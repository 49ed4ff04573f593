"""One optimizer step: its time, its launches and its memory."""

import argparse
import functools
import importlib.util
import os
import pkgutil
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import timm
import timm.optim
import torch
from timm.utils import ModelEmaV3, adaptive_clip_grad
from torch.nn.utils import clip_grad_norm_

import hydra_optim
from benchmarks.timing import MODELS, Run, medians, show
from hydra_optim.optimizers import layout, self_check
from hydra_optim.optimizers.optimizer import Optimizer
from hydra_optim.torch_private import TorchDispatchMode, foreach

CLIP = "clip=global_norm"
AVERAGE = "optimizer.ema_decay=0.9998"
SIX_BYTES = "optimizer.state_bits=8", "optimizer.master_weights=false", "optimizer.stochastic_rounding=true"
TINY = "tiny"  # ViT-B's parameters and groups, at a width of 8
HOST_CASES = {  # the dtype and the overrides
    "AdamW with clipping": ("float32", [CLIP]),
    "AdamW with clipping and a weight average": ("float32", [CLIP, AVERAGE]),
    "SGD with clipping": ("float32", ["optimizer=sgd", "optimizer.lr=1e-3", "optimizer.weight_decay=1e-4", CLIP]),
    "LAMB": ("float32", ["optimizer=lamb"]),
    "AdamW with clipping, bf16 weights": ("bfloat16", [CLIP]),
}
# The other AdamWs that save memory: each one's class, its arguments, and whether it runs on a CPU.
_SMALL_PEERS: dict[str, tuple[str, dict[str, Any], bool]] = {
    "bitsandbytes, 8 bits": ("bitsandbytes.optim:AdamW8bit", {}, True),
    "torchao, 8 bits and stochastic rounding": ("torchao.optim:AdamW8bit", {"bf16_stochastic_round": True}, True),
    "optimi, Kahan summation": ("optimi:AdamW", {"kahan_sum": True}, True),
    "FlashOptim": ("flashoptim:FlashAdamW", {}, False),
}
FLOOR = "the memory floor"
# AdamW with a clip moves 32 bytes for each weight, and an in-place add moves 12.
ADAMW_BYTES_OVER_ADD = 32 / 12

# For each comparison, the functions that make its runs. Each is called late, since an optimizer's state is large.
Races = dict[str, dict[str, Callable[[], Run]]]


def import_offline(path: str) -> Any:
    """Importing bitsandbytes would look for kernels on Hugging Face's hub."""
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        return pkgutil.resolve_name(path)


class Subject:
    """A model with gradients, and the ways to step it."""

    def __init__(self, name: str, device: str, dtype: torch.dtype = torch.float32):
        torch.manual_seed(0)
        tiny = {"embed_dim": 8, "num_heads": 1, "num_classes": 8}
        model = timm.create_model(MODELS["ViT-B"], **tiny) if name == TINY else timm.create_model(name)
        self.model = model.to(device, dtype)
        self.params = list(self.model.parameters())
        self._grads = [torch.randn_like(p) * 1e-2 for p in self.params]  # of a norm that gets clipped
        for param, grad in zip(self.params, self._grads, strict=True):
            param.grad = grad.clone()

    def refill(self) -> None:
        foreach.copy_([p.grad for p in self.params], self._grads)

    def ours(self, *overrides: str) -> Run:
        cfg = hydra_optim.compose(["grouping=layer_decay", "schedule=constant", *overrides])
        return hydra_optim.build(cfg, self.model)[0].step

    def groups(self, decay: float) -> list[dict[str, Any]]:
        groups = timm.optim.param_groups_layer_decay(self.model, decay, self.model.no_weight_decay())
        return [{**group, "lr": 1e-3 * group["lr_scale"]} for group in groups]

    def timms(self, name: str, decay: float) -> Any:
        return timm.optim.create_optimizer_v2(self.model, name, lr=1e-3, weight_decay=decay, layer_decay=0.75)

    def clipped(self, optimizer: torch.optim.Optimizer) -> Run:
        return lambda: (clip_grad_norm_(self.params, 1.0), optimizer.step())

    def floor(self) -> Run:
        """An in-place add. Its time, scaled by `ADAMW_BYTES_OVER_ADD`, is the least that the memory allows."""
        return torch.no_grad()(lambda: foreach.add_(self.params, self._grads, alpha=1e-9))

    def masters_by_hand(self) -> Run:
        masters = [p.detach().float() for p in self.params]
        weights = [p.detach().clone() for p in self.params]  # or ours would see them changed at every step
        optimizer = torch.optim.AdamW(masters, fused=True)

        @torch.no_grad()
        def step() -> None:
            for master, param in zip(masters, self.params, strict=True):
                master.grad = param.grad.float()
            clip_grad_norm_(masters, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            foreach.copy_(weights, masters)

        return step

    def with_timms_average(self) -> Run:
        step, average = self.ours(CLIP), ModelEmaV3(self.model)
        return lambda: (step(), average.update(self.model))

    def with_timms_adaptive_clip(self) -> Run:
        optimizer = torch.optim.AdamW(self.groups(0.05), fused=True)
        return lambda: (adaptive_clip_grad(self.params), optimizer.step())

    def peer(self, path: str, arguments: dict[str, Any]) -> Run:
        return self.clipped(import_offline(path)(self.groups(0.05), lr=1e-3, **arguments))

    def small_state_races(self) -> Races:
        """For bf16 weights, against the peers that are installed and run on this device."""
        makers: dict[str, Callable[[], Run]] = {"ours": lambda: self.ours(CLIP, *SIX_BYTES)}
        for name, (path, arguments, runs_on_cpu) in _SMALL_PEERS.items():
            package = path.replace(":", ".").partition(".")[0]
            if importlib.util.find_spec(package) and (runs_on_cpu or self.params[0].is_cuda):
                makers[name] = functools.partial(self.peer, path, arguments)
        return {"AdamW with clipping, bf16 weights and small state": makers}

    def further_races(self) -> Races:
        races: Races = {
            "AdamW with clipping and a weight average": {
                "ours": lambda: self.ours(CLIP, AVERAGE),
                "our step, then timm's ModelEmaV3": self.with_timms_average,
            },
            "AdamW with clip=adaptive": {
                "ours": lambda: self.ours("clip=adaptive"),
                "timm's adaptive_clip_grad, then torch's fused": self.with_timms_adaptive_clip,
            },
        }
        if self.params[0].is_cuda:  # on a CPU, one step takes many seconds
            races["Muon"] = {"ours": lambda: self.ours("optimizer=muon"), "timm's": lambda: self.timms("muon", 0).step}
        return races

    def races(self) -> Races:
        adamw, sgd = torch.optim.AdamW, torch.optim.SGD
        if self.params[0].dtype != torch.float32:
            return {
                "AdamW with clipping, bf16 weights and fp32 masters": {
                    "ours": lambda: self.ours(CLIP),
                    "by hand: copy, clip_grad_norm_, fused, copy back": self.masters_by_hand,
                }
            }
        return {
            "AdamW with clipping": {
                "ours": lambda: self.ours(CLIP),
                "one group a parameter, torch's default": lambda: self.clipped(
                    adamw([{"params": [p]} for p in self.params])
                ),
                "timm's default": lambda: self.clipped(self.timms("adamw", 0.05)),
                "torch's fused, by hand": lambda: self.clipped(adamw(self.groups(0.05), fused=True)),
                FLOOR: self.floor,
            },
            "AdamW without clipping": {
                "ours": self.ours,
                "torch's fused, by hand": lambda: adamw(self.groups(0.05), fused=True).step,
            },
            "SGD with clipping": {
                "ours": lambda: self.ours("optimizer=sgd", "optimizer.lr=1e-3", "optimizer.weight_decay=1e-4", CLIP),
                "timm's default": lambda: self.clipped(self.timms("momentum", 1e-4)),
                "torch's fused, by hand": lambda: self.clipped(sgd(self.groups(1e-4), momentum=0.9, fused=True)),
            },
            "LAMB": {
                "ours": lambda: self.ours("optimizer=lamb"),
                "timm's": lambda: self.timms("lamb", 0.01).step,
            },
        }


def _race(subject: Subject, label: str, races: Races, rounds: int) -> None:
    for title, makers in races.items():
        is_close_race = "without" in title  # without a clip, a gap of 2% matters, and takes more rounds to show
        runs = {name: make() for name, make in makers.items()}
        seconds = medians(runs, rounds * 4 if is_close_race else rounds, subject.refill)
        if FLOOR in seconds:
            seconds[FLOOR] *= ADAMW_BYTES_OVER_ADD
        show(f"{label}: {title}", seconds)
        if subject.params[0].is_cuda:
            _show_on_gpu(runs, subject.refill)


def _show_on_gpu(runs: dict[str, Run], refill: Run) -> None:
    """Where each step's time goes: the host's share, the kernels' own time, and how many launches it takes."""
    for name, run in runs.items():
        host_times = []
        for _ in range(9):
            refill()
            torch.cuda.synchronize()
            start = time.perf_counter()
            run()
            host_times.append(time.perf_counter() - start)
        host_ms, kernels = statistics.median(host_times) * 1e3, kernel_seconds(run)
        print(f"  {name:<58}host {host_ms:.2f} ms, kernels {sum(kernels) * 1e3:.2f} ms, {len(kernels)} launches")


def kernel_seconds(run: Run) -> list[float]:
    """The time of each launch and copy on the GPU, in one run."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    on_device = [event for event in profile.events() if "CUDA" in str(event.device_type)]
    return [event.device_time / 1e6 for event in on_device if not event.is_user_annotation]


def _race_on(label: str, args: argparse.Namespace) -> None:
    for dtype in (torch.float32, torch.bfloat16):
        subject = Subject(MODELS[label], args.device, dtype)
        _race(subject, label, subject.races(), args.rounds)


def step(args: argparse.Namespace) -> None:
    _race_on("ViT-B", args)


def step_swin(args: argparse.Namespace) -> None:
    _race_on("Swin-T", args)


def step_small(args: argparse.Namespace) -> None:
    """8 bits and stochastic rounding. torchao first compiles its step for each shape, which takes minutes."""
    subject = Subject(MODELS["ViT-B"], args.device, torch.bfloat16)
    _race(subject, "ViT-B", subject.small_state_races(), min(args.rounds, 5))


def step_extras(args: argparse.Namespace) -> None:
    """The weight average, adaptive clipping and Muon."""
    for label, name in MODELS.items():
        subject = Subject(name, args.device)
        _race(subject, label, subject.further_races(), args.rounds)


def training_step(args: argparse.Namespace) -> None:
    """Forward, backward and the step, on a batch that suits the device."""
    on_gpu = args.device == "cuda"
    subject, batch_size = Subject(MODELS["ViT-B"], args.device), 64 if on_gpu else 1
    images = torch.randn(batch_size, 3, 224, 224, device=args.device)

    def training(step: Run) -> Run:
        def run() -> None:
            subject.model.zero_grad()
            with torch.autocast(args.device, torch.bfloat16, enabled=on_gpu):
                loss = subject.model(images).float().square().mean()
            loss.backward()
            step()

        return run

    makers = subject.races()["AdamW with clipping"]
    runs = {name: training(makers[name]()) for name in ("ours", "timm's default", "torch's fused, by hand")}
    show(f"ViT-B: a whole training step at batch {batch_size}", medians(runs, args.rounds if on_gpu else 7))


class _Operations(TorchDispatchMode):
    """Counts the operations that a GPU would launch: all but views, allocations and reads of a step counter."""

    count = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_free = operator.is_view or any(word in str(operator) for word in ("empty", "_local_scalar", "unsafe_view"))
        self.count += not is_free
        return operator(*args, **(kwargs or {}))


@contextmanager
def triton_without_launches() -> Iterator[list[Any]]:
    """Let the Triton back end take CPU tensors, and note its launches in place of making them."""
    launches: list[Any] = []

    def launch(kernel: Any, *arguments: Any, **_: Any) -> None:
        launches.append(None)
        if kernel.__name__ == "decide":
            arguments[-1].zero_()  # the skip flag, which the step reads now and then

    with (
        mock.patch("triton.runtime.KernelInterface.__getitem__", lambda kernel, _: functools.partial(launch, kernel)),
        mock.patch.object(self_check, "find_fault", return_value=None),
        mock.patch.dict(os.environ, TRITON_INTERPRET="1"),
    ):
        yield launches


def host_share(args: argparse.Namespace) -> None:
    """What can be said of a GPU's step without a GPU: the Python around the launches, and their number."""
    if importlib.util.find_spec("triton") is None:
        print("Triton is not installed.")
        return
    for label, name in MODELS.items():
        print(f"\n{label}: the Triton back end, with its launches stubbed out")
        subjects = {dtype: Subject(name, "cpu", getattr(torch, dtype)) for dtype in ("float32", "bfloat16")}
        small = {"the same, with 8 bits and stochastic rounding": ("bfloat16", [CLIP, *SIX_BYTES])}
        for title, (dtype, overrides) in {**HOST_CASES, **small}.items():
            with triton_without_launches() as launches:
                run = subjects[dtype].ours("optimizer.backend=triton", *overrides)
                seconds = medians({"ours": run}, 10 * args.rounds)["ours"]
                launches.clear()
                run()
            print(f"  {title:<58}{seconds * 1e3:10.3f} ms {len(launches):4} launches")


def step_checks(args: argparse.Namespace) -> None:
    """What a step spends on noticing parameters that nothing trains, and streaks of skipped updates."""
    subject = Subject(MODELS["ViT-B"], "cpu")
    step: Any = subject.ours(CLIP)
    optimizer, calls = step.__self__, 100  # the checks do more in some steps than in others

    def check() -> None:
        for _ in range(calls):
            optimizer._check_progress(has_scaler=False)

    seconds = medians({"ours": step, "its checks": check}, args.rounds, subject.refill)
    show("ViT-B: AdamW with clipping", {**seconds, "its checks": seconds["its checks"] / calls})


def operations(args: argparse.Namespace) -> None:
    """The operations in a step of the multi-tensor back end. On a GPU, one may take several launches."""
    subject = Subject(MODELS["ViT-B"], "cpu")
    print("\nViT-B: operations in one step with torch's multi-tensor kernels")
    for overrides in (CLIP, "clip=norm", "clip=adaptive", "optimizer=lamb", "optimizer=muon"):
        with mock.patch.object(layout, "one_at_a_time", return_value=False), _without_matrix_products():
            run = subject.ours("optimizer.backend=torch", overrides)
            run()
            with _Operations() as counted:
                run()
        print(f"  {overrides:<58}{counted.count:10}")


def _without_matrix_products() -> Any:
    """Muon's matrix products take minutes on a CPU, so one cheap operation stands in for each."""
    return mock.patch.object(torch, "baddbmm", lambda *_, out, **__: out.zero_())


def _bytes_beyond_state(make: Callable[[], Run], device: str) -> int:
    """The most that tensors took during two steps, less what stays as the optimizer's state."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        run: Any = make()
        run()
        run()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes() if device in str(event.device_type()).lower() else 0
        peak = max(peak, held)
    ours = getattr(run, "__self__", None)
    if not isinstance(ours, Optimizer):
        return peak - held
    # Our scratch buffer and Triton's tables stay too, and are no state.
    return peak - sum(value.nbytes for state in ours.state.values() for value in state.values())


def memory(args: argparse.Namespace) -> None:
    for dtype in (torch.float32, torch.bfloat16):
        subject = Subject(MODELS["ViT-B"], args.device, dtype)
        largest = 4 * max(p.numel() for p in subject.params)
        for title, makers in subject.races().items():
            print(f"\nViT-B: {title}: peak memory beyond the state")
            for name, make in makers.items():
                if make != subject.floor:
                    subject.refill()
                    size = _bytes_beyond_state(make, args.device)
                    print(f"  {name:<58}{size / 1e6:10.1f} MB {size / largest:8.2f} x the largest parameter")


def memory_small(args: argparse.Namespace) -> None:
    for label, name in MODELS.items():
        subject = Subject(name, args.device, torch.bfloat16)
        step: Any = subject.ours(CLIP, *SIX_BYTES)
        beyond = _bytes_beyond_state(lambda: step, args.device)  # noqa: B023
        state = [value for found in step.__self__.state.values() for value in found.values()]
        size = 2 * sum(param.nbytes for param in subject.params) + sum(value.nbytes for value in state)
        print(f"\n{label}: AdamW with clipping, bf16 weights and small state")
        print(f"  weights, gradients and state: {size / sum(map(torch.numel, subject.params)):.3f} bytes a parameter")
        print(f"  peak memory beyond them: {beyond / 1e6:.1f} MB")


PARTS = [step, step_swin, step_extras, training_step, memory, memory_small, host_share, step_checks, operations]
PARTS_BY_NAME_ONLY = [step_small]
