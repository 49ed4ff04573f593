"""A schedule that counts updates, in a loop that steps it once an epoch, would never leave its warm-up."""

import pytest
import torch

import hydra_optim
from hydra_optim.errors import ConfigWarning

pytestmark = pytest.mark.quick


def loop(overrides, updates_per_step, **lengths):
    """Returns the scheduler's position. Any warning fails the test, unless it is expected."""
    optimizer, scheduler = hydra_optim.build(hydra_optim.compose(overrides), torch.nn.Linear(2, 2), **lengths)
    for updates in updates_per_step:
        for _ in range(updates):
            optimizer.step()
        scheduler.step()
    return scheduler.last_epoch


@pytest.mark.parametrize(
    ("updates", "lengths"),
    [(25, {"total_steps": 100}), (25, {"total_steps": 110}), (5, {"total_steps": 20, "steps_per_epoch": 5})],
)
def test_it_warns_once(updates, lengths):
    with pytest.warns(ConfigWarning, match=f"once for {updates} updates") as caught:
        loop(["schedule=cosine"], [updates] * 4, **lengths)
    assert len(caught) == 1


def test_it_warns_when_the_first_drop_is_missed():
    assert loop(["schedule=multistep"], [25, 25, 25], total_steps=100) == 3
    with pytest.warns(ConfigWarning, match="25 times too slowly"):
        loop(["schedule=multistep"], [25, 25, 25, 1], total_steps=100)


@pytest.mark.parametrize(
    ("schedule", "updates_per_step", "total_steps"),
    [
        pytest.param("cosine", [1] * 30, 30, id="after every update"),
        pytest.param("cosine", [12, 1, 1], 100, id="a GradScaler skips the first updates"),
        pytest.param("cosine", [5] * 10, 100, id="a critic's updates"),
        pytest.param("cosine", [25] * 3, 3, id="total_steps counts epochs"),
        pytest.param("cosine", [50], 100, id="the scheduler is set aside"),
        pytest.param("constant", [25] * 4, 100, id="the learning rate never moves"),
    ],
)
def test_other_loops_get_no_warning(schedule, updates_per_step, total_steps):
    assert loop([f"schedule={schedule}"], updates_per_step, total_steps=total_steps) == len(updates_per_step)
