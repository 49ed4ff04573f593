"""The examples on the optimizer's pages of the manual."""

from tests import manual


def test_the_step(capsys):
    made = manual.run("step.md", "step")
    assert capsys.readouterr().out.startswith("torch ")
    assert made["averaged_loss"] != made["model"](made["inputs"]).square().mean().item()


def test_resuming_and_adopting(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for names, position in ((["resume"], 1), (["resume", "adopt"], 0)):
        made = manual.run("optimizer-state.md", *names)
        assert made["optimizer"].state[made["model"].weight]["step"] == 1
        assert made["scheduler"].last_epoch == position
