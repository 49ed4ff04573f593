import shutil

import pytest

from tests.runs.apps import Problem, once


@pytest.fixture(scope="package")
def unbroken(tmp_path_factory):
    once(folder := tmp_path_factory.mktemp("unbroken"))
    return folder


@pytest.fixture(scope="package")
def _half_done(tmp_path_factory):
    def fails_in_third_epoch(cfg, run):
        problem = Problem(cfg, run)
        run.log(first_loss=problem.loss())
        for epoch in run.epochs(cfg.epochs):
            problem.train_epoch()
            run.log(val_loss=problem.loss(), lr=problem.scheduler.get_last_lr()[0])
            if epoch == 2:
                raise OSError("the app's own")

    with pytest.raises(OSError, match="the app's own"):  # with its traceback
        once(folder := tmp_path_factory.mktemp("half"), function=fails_in_third_epoch)
    return folder


@pytest.fixture
def half_done(_half_done, tmp_path):
    return shutil.copytree(_half_done, tmp_path / "half")
