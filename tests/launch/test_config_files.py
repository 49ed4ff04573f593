"""YAML files that Hydra would misread, or hang on."""

import pytest

from tests.launch.support import conf_with, launch

RECIPE = "# @package _global_\ndefaults:\n  - override /optimizer: sgd\n"
LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{at + 1}: &a{at + 1} [*a{at}, *a{at}, *a{at}]\n" for at in range(20))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{at + 1}: &a{at + 1} [*a{at}]\n" for at in range(99))


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("mine.yaml", ("\ufeff" + RECIPE).encode(), "mine.yaml has a byte-order mark"),
        ("mine.yaml", ("# Ours.\n" + RECIPE).encode(), "mine.yaml has another line before `# @package`"),
        ("mine.yaml", "\ufeff# @package _global_\nepochs: 9\n".encode(), "mine.yaml has a byte-order mark"),
        ("mine.yml", RECIPE.encode(), "mine.yml ends in .yml"),
        ("mine.yaml", RECIPE.encode("utf-16"), "mine.yaml is not UTF-8"),
        ("mine.yaml", b"#" * 1_000_001, "1,000,000 bytes"),
        ("mine.yaml", LAUGHS.encode(), "its aliases repeat more than 10,000 values"),
        ("mine.yaml", b"a: " + b"[" * 150 + b"]" * 150, "nested more than 32 deep"),
        ("mine.yaml", CHAIN.encode(), "nested more than 32 deep"),
        ("mine.yaml", b"a: &a [*a]", "the alias *a contains itself"),
        ("mine.yaml", b"a: [1\nb: 2", 'mine.yaml", line'),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_named(name, content, words, tmp_path):
    conf = conf_with(tmp_path, "")
    (conf / "recipe").mkdir()
    (conf / "recipe" / name).write_bytes(content)
    said = launch("recipe=mine", f"hydra.run.dir={tmp_path}/run", conf=conf, status=1)
    assert words in said and len(said) < 1000


def test_ordinary_aliases_work_and_a_file_that_is_not_chosen_is_left_alone(tmp_path):
    conf = conf_with(tmp_path, "base: &base {width: 3}\nwide: {<<: *base, depth: 2}\n")
    (conf / "other.yaml").write_text(LAUGHS)
    said = launch(f"hydra.run.dir={tmp_path}/run", conf=conf, function=lambda cfg: cfg.wide.width * cfg.wide.depth)
    assert "val_loss 6.0000" in said
