"""Which folders are a sweep's jobs, and whose checkpoints `--keep-checkpoints` deletes."""

import shutil

import pytest
from filelock import FileLock

from hydra_optim.report.summary import summarise
from hydra_optim.sweeps import folder
from hydra_optim.sweeps.ranking import Sweep
from tests.commands import contents
from tests.report.sweeps import write_job
from tests.sweeps.support import with_checkpoints

pytestmark = pytest.mark.quick


def run(parent, score, name, seed=0, x=None, **fields):
    path = write_job(parent, score, {"x": x or name}, seed, name=name, share_done=1, **fields)
    (path / "last.pt").touch()
    (path / "best.pt").touch()
    return path


def job(sweep, *arguments, **keys):
    folder.note_first_launch(sweep, {}, [])
    folder.mark(sweep, path := run(sweep, *arguments, **keys))
    return path


def keep(sweep, count, seeds=()):
    Sweep.read(sweep).keep_best_checkpoints(count, seeds)
    return with_checkpoints(sweep)


@pytest.mark.parametrize("others_score", [0.0, 9.0])
def test_other_runs_are_neither_ranked_nor_touched(others_score, tmp_path):
    job(tmp_path, 0.1, "deep/winner")
    loser = job(tmp_path, 0.5, "x=loser")
    run(tmp_path, others_score, "old")
    run(tmp_path, others_score, "x=dead", status="running")
    job(tmp_path / "inner", others_score, "x=loser")
    shutil.copytree(loser, tmp_path / "backup")
    others = {"old", "x=dead", "inner/x=loser", "backup"}
    before = {name: sorted((tmp_path / name).iterdir()) for name in others}
    assert keep(tmp_path, 1) == {"deep/winner", *others}
    said = summarise(tmp_path)
    assert "Best: x=deep/winner" in said and "aren't ranked: backup, inner/x=loser, old, x=dead." in said
    assert before == {name: sorted((tmp_path / name).iterdir()) for name in others}


def test_a_job_behind_a_link_is_ranked_but_keeps_its_checkpoints(tmp_path):
    sweep, disk = tmp_path / "sweep", tmp_path / "disk"
    job(sweep, 0.1, "a").rename(disk)
    (sweep / "a").symlink_to(disk)
    job(sweep, 0.2, "b")
    job(sweep, 0.3, "c")
    (sweep / "best").symlink_to(sweep / "b")
    (sweep / "loop").symlink_to(sweep)
    (tmp_path / "link").symlink_to(sweep)
    before = contents(disk)
    assert [path.name for path in folder.job_folders(sweep)] == ["a", "b", "c"]
    keep(tmp_path / "link", 0)
    assert contents(disk) == before and not list(sweep.glob("[bc]/*.pt"))


def test_a_job_outside_the_sweeps_folder_keeps_its_checkpoints(tmp_path):
    assert not folder.may_delete_in(tmp_path / "sweep", job(tmp_path / "sweep", 0.5, "../outside"))


def test_a_job_that_another_launch_holds_or_has_moved_on_keeps_its_checkpoints(tmp_path):
    job(tmp_path, 0.1, "a")
    loser = job(tmp_path, 0.5, "b", updates=10)
    with FileLock(loser / ".lock"):
        assert keep(tmp_path, 1) == {"a", "b"}
    as_it_was = Sweep.read(tmp_path)
    (loser / "result.json").write_text((loser / "result.json").read_text().replace('"updates": 10', '"updates": 20'))
    as_it_was.keep_best_checkpoints(1, ())
    assert with_checkpoints(tmp_path) == {"a", "b"} and keep(tmp_path, 1) == {"a"}


def test_a_setting_is_judged_once_it_has_ended_the_launchs_seeds(tmp_path):
    for seed in (0, 1, 2):
        job(tmp_path, 0.4, f"a{seed}", seed, "a")
    for seed in (0, 1):
        job(tmp_path, 0.5, f"b{seed}", seed, "b")
    assert len(keep(tmp_path, 1, ["1", "2"])) == 5
    job(tmp_path, 0.0, "b2", 2, "b")
    assert keep(tmp_path, 1, ["1", "2"]) == {"b0", "b1", "b2"}


def test_after_more_seeds_the_verdict_names_a_folder_that_has_weights(tmp_path):
    job(tmp_path, 0.1, "a0", 0, "a")
    job(tmp_path, 0.2, "b0", 0, "b")
    assert keep(tmp_path, 1) == {"a0"}
    job(tmp_path, 0.9, "a1", 1, "a")
    assert keep(tmp_path, 1) == {"a0", "a1"}  # or there would be none
    assert "Best: x=b" in (said := summarise(tmp_path)) and "Its checkpoints have been deleted" in said
    job(tmp_path, 0.2, "b1", 1, "b")
    assert keep(tmp_path, 1) == {"b1"} and f"Its folder: {tmp_path / 'b1'}" in summarise(tmp_path)
