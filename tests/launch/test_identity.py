"""What makes a config the same run, and keeping the environment's text out of everything that we write."""

import hashlib
import random
import shutil
import warnings

import pytest
from omegaconf import OmegaConf

from hydra_optim.config import compat, identity
from hydra_optim.errors import ConfigWarning
from tests.commands import ROOT, call, checkpoint, result
from tests.launch.support import conf_with, launch

FIRST, SECOND = "first-made-up-token", "second-made-up-token"
SECRETS = """
api_token: ${oc.env:API_TOKEN}
logger:
  url: https://${..api_token}@example.com
  headers: [plain, "Bearer ${oc.env:API_TOKEN}"]
copy: ${logger}
"""


def assert_nowhere(folder, *said):
    texts = [path.read_bytes() + str(path).encode() for path in folder.rglob("*") if path.is_file()]
    texts += [text.encode() for text in said]
    for token in (FIRST, SECOND):
        unsalted = hashlib.sha256(token.encode()).hexdigest()[:12]
        assert not any(token.encode() in text or unsalted.encode() in text for text in texts)


def test_a_token_is_in_no_file_and_no_message_even_once_it_is_rotated(tmp_path, monkeypatch):
    conf, sweep = conf_with(tmp_path, SECRETS), tmp_path / "sweep"
    typed = ["-m", "+typed=${oc.env:API_TOKEN}", f"hydra.sweep.dir={sweep}"]
    monkeypatch.setenv("API_TOKEN", FIRST)
    first = launch(*typed, "optimizer.lr=0.1,0.2", conf=conf)
    assert "is finished" in launch(*typed, "optimizer.lr=0.1", conf=conf)
    monkeypatch.setenv("API_TOKEN", SECOND)
    second = launch(*typed, "optimizer.lr=0.1,0.3", conf=conf, status=1)
    assert "api_token ${oc.env:API_TOKEN} (digest " in second
    assert_nowhere(sweep, first, second)
    assert result(sweep / "optimizer.lr=0.1")["config"]["logger"]["headers"][0] == "plain"
    restored = identity.with_environment(checkpoint(sweep / "optimizer.lr=0.1"))
    logger = {"url": f"https://{SECOND}@example.com", "headers": ["plain", f"Bearer {SECOND}"]}
    assert (restored["api_token"], restored["logger"], restored["copy"]) == (SECOND, logger, logger)


def test_a_sweep_of_39c92b5_is_reported_and_goes_on_without_its_token(tmp_path, monkeypatch):
    """Its two jobs, optimizer.lr=0.1 and 0.2, ran with the first and the second token."""
    sweep = shutil.copytree(ROOT / "tests/stored/39c92b5/token", tmp_path / "sweep")
    said = call("report", sweep).out
    assert "Best" in said and "api_token" in said
    monkeypatch.setenv("API_TOKEN", FIRST)
    words = ["-m", "+typed=${oc.env:API_TOKEN}", "optimizer.lr=0.1,0.2", f"hydra.sweep.dir={sweep}"]
    again = launch(*words, conf=conf_with(tmp_path, SECRETS), status=1)
    assert "optimizer.lr=0.1 is finished" in again and "with other settings (api_token" in again
    for job in sweep.glob("optimizer.lr=*"):
        (job / "result.json").unlink()  # as the release wrote it
    assert_nowhere(sweep, said, again)


def test_moving_a_value_to_the_environment_is_no_change(tmp_path, monkeypatch):
    folder = f"hydra.run.dir={tmp_path}/run"
    launch(folder, conf=conf_with(tmp_path, f"api_token: {FIRST}\n"))
    conf = conf_with(tmp_path, "api_token: ${oc.env:API_TOKEN}\n")
    monkeypatch.setenv("API_TOKEN", FIRST)
    assert "is finished" in launch(folder, conf=conf)
    monkeypatch.setenv("API_TOKEN", SECOND)
    said = launch(folder, conf=conf, status=1)
    assert "api_token" in said and FIRST not in said and SECOND not in said


def test_a_key_that_cannot_be_resolved_hides_no_change(tmp_path, monkeypatch):
    conf = conf_with(tmp_path, "unused: ${oc.env:NEVER_SET}\nmissing: ???\noptimizer:\n  lr: ${oc.env:LR}\n")
    monkeypatch.setenv("LR", "0.1")
    launch(f"hydra.run.dir={tmp_path}/run", conf=conf)
    monkeypatch.setenv("LR", "0.2")
    assert "optimizer.lr 0.1 -> 0.2" in launch(f"hydra.run.dir={tmp_path}/run", conf=conf, status=1)


def record(written, **values):
    cfg = OmegaConf.create({**written, **values})
    return identity.describe(OmegaConf.to_container(cfg), OmegaConf.to_container(cfg, resolve=True), "salt", "seed")


@pytest.mark.parametrize(
    "follower",
    [
        ["seed${seed}", "fixed"],
        [{"name": "${seed}"}],
        "${oc.select:seed}",
        "${twice:${seed}}",
        "${twice:${data.split}}",
        "${oc.env:HOME}/${seed}",
        "${data}",
    ],
)
def test_what_follows_the_seed_is_the_same_for_all_seeds(follower):
    compat.register_resolver("twice", lambda value: 2 * value)
    written = {"data": {"split": "${seed}"}, "follower": follower}
    assert identity.differing_keys(record(written, seed=1), record(written, seed=2)) == ["seed"]


def test_a_change_beside_the_seed_is_seen(monkeypatch):
    tags = [record({"seed": 0, "tags": ["seed${seed}", tag]}) for tag in "ab"]
    assert identity.differing_keys(*tags) == ["tags"]
    paths = []
    for root in "ab":
        monkeypatch.setenv("ROOT", root)
        paths.append(record({"seed": 0, "path": "${oc.env:ROOT}/${seed}"}))
    assert identity.differing_keys(*paths) == ["path"]


@pytest.mark.parametrize("seed", range(20))
def test_no_chain_of_references_carries_a_token_out(seed, monkeypatch):
    monkeypatch.setenv("API_TOKEN", FIRST)
    compat.register_resolver("secret", lambda name: FIRST)
    compat.register_resolver("shout", lambda value: str(value).upper())
    draw = random.Random(seed)
    source = draw.choice(["${oc.env:API_TOKEN}", "${secret:API_TOKEN}", "${oc.decode:${oc.env:API_TOKEN}}"])
    written, keys = {"s0": {"value": source, "name": "value", "plain": "kept"}}, ["s0.value"]
    for at in range(1, 6):
        key = draw.choice(keys)
        section = key.partition(".")[0]
        forms = ["${KEY}", "x${KEY}y", "${shout:${KEY}}", "${oc.select:KEY,none}", "${..KEY}", "${SECTION.${s0.name}}"]
        text = draw.choice([*forms, "${SECTION}"]).replace("KEY", key).replace("SECTION", section)
        written[f"s{at}"] = {"value": text, "list": [1, text.replace("${..", "${...")]}
        keys.append(f"s{at}.value")
    stored = record(written)
    assert FIRST not in str(stored).lower() and stored["config"]["s0"]["plain"] == "kept"
    assert identity.with_environment(stored)["s0"]["value"] == FIRST


def test_a_seed_that_follows_the_jobs_number_cannot_change_unseen(tmp_path):
    words = ["-m", "seed=${hydra:job.num}", f"hydra.sweep.dir={tmp_path}"]
    launch(*words, "optimizer.lr=0.1,0.2")
    assert "seed 1 -> 0" in launch(*words, "optimizer.lr=0.2", status=1)


def test_an_error_that_quotes_the_token_is_stored_and_shown_without_it(tmp_path, monkeypatch):
    def function(cfg):
        warnings.warn(f"{cfg.logger.url} is slow", ConfigWarning, stacklevel=1)
        raise ConnectionError(f"{cfg.logger.url} doesn't answer")

    monkeypatch.setenv("API_TOKEN", FIRST)
    keys = {"function": function, "conf": conf_with(tmp_path, SECRETS), "status": 1}
    said = launch("-m", "seed=0,1", f"hydra.sweep.dir={tmp_path}/sweep", **keys)
    assert "https://${oc.env:API_TOKEN}@example.com doesn't answer" in said
    assert_nowhere(tmp_path / "sweep", said)
