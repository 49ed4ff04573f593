"""Steps with a closure, and algorithms such as SAM that run the model again in the middle of theirs."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from hydra_optim.optimizers import algorithms, standalone
from hydra_optim.optimizers.groups import parameters_in, zero_gradients
from hydra_optim.optimizers.step import LossScaling, Step
from hydra_optim.torch_private import write_count


def run_with_closure(step: Step, closure: Callable[[], Any], scaling: LossScaling) -> Any:
    """Evaluate the closure, and update. Returns the loss."""
    step.refuse_while_averaged("optimizer.step()")
    algorithm = step.algorithm
    inner = _InnerClosure(step, closure)
    has_gradients = any(param.grad is not None for param in parameters_in(algorithm.param_groups))
    # With SAM, the user has run the first backward pass, and the closure is for the second.
    is_for_second_gradients = standalone.takes_two_steps(algorithm) and has_gradients
    if not is_for_second_gradients:
        inner.evaluate_ahead()

    def run_algorithm() -> None:
        inner.note_weights()
        algorithm.step(inner)

    is_built_in = isinstance(algorithm, algorithms.BuiltIn)
    takes_closure = not is_built_in and bool(inspect.signature(algorithm.step).parameters)
    step.run(scaling, run_algorithm if takes_closure else None)
    return inner.first_loss


@torch.no_grad()
def run_second_step(step: Step, second_step: Callable[[], Any]) -> None:
    """SAM's update. It also moves the weights back, so it has to run even if the gradients aren't finite."""
    step.run(LossScaling(), second_step)
    if step.skip is not None and step.skip.item():
        zero_gradients(step.algorithm.param_groups)
        with step.running_algorithm_method():
            second_step()


class _InnerClosure:
    """The closure that an algorithm gets.

    Our step has usually evaluated the user's closure already, in order to clip. The algorithm's first call then gets
    that loss, unless it has moved the weights or cleared their gradients. Any other call evaluates and clips again.
    """

    def __init__(self, step: Step, closure: Callable[[], Any]):
        self._step, self._closure = step, closure
        self.first_loss: Any = None
        self._has_unused_loss = False
        self._weights_then: list[tuple[int, bool]] = []

    def evaluate_ahead(self) -> None:
        self._evaluate()
        self._has_unused_loss = True

    def note_weights(self) -> None:
        self._weights_then = self._weights_now()

    def _weights_now(self) -> list[tuple[int, bool]]:
        """For each weight: how often it was written to, and whether its gradient is missing."""
        weights = parameters_in(self._step.algorithm.param_groups)
        return [(write_count(weight), weight.grad is None) for weight in weights]

    def _evaluate(self) -> Any:
        with torch.enable_grad():
            loss = self._closure()
        if self.first_loss is None:
            self.first_loss = loss
        return loss

    def __call__(self) -> Any:
        can_reuse_loss = self._has_unused_loss and self._weights_now() == self._weights_then
        self._has_unused_loss = False
        if can_reuse_loss:
            return self.first_loss
        if self._step.has_masters:
            raise standalone.no_masters_error(self._step.algorithm, standalone.RUNS_THE_MODEL_AGAIN)
        loss = self._evaluate()
        self._step.retake_gradients()
        return loss
