import runpy
from pathlib import Path

import pytest
from support import SENTENCES, config_for, write

import syntaxjax
from syntaxjax.config.loading import flat_config
from syntaxjax.runs.setup import set_up_run
from syntaxjax.runs.validation import validate

ROOT = Path(__file__).parents[2]
SHIPPED = [
    f"{path.stem}:{variant}".rstrip(":")
    for path in sorted((ROOT / "configs").glob("[a-z]*.py"))
    for variant in runpy.run_path(str(path)).get("VARIANTS", [""])
]


@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_configs_are_valid_and_only_the_papers_use_syntax(name):
    config = syntaxjax.load_config(name, {"data.path": "somewhere"})
    validate(config)
    plain = config.smoothing.kind == "none" and not config.attention_penalty.weight
    assert plain == (not name.startswith(("smoothing", "sudden")) or name.endswith("baseline"))


def test_the_manual_lists_every_key():
    manual = "".join(runpy.run_path(str(ROOT / "docs" / "hooks" / "reference.py"))["keys"]())
    assert [
        key for key in flat_config(syntaxjax.load_config("mlm:tiny")) if f"`{key}`" not in manual
    ] == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.step": 5}, r"Did you mean.*train\.steps"),
        ({"train.steps": "many"}, "whole number"),
        ({"smoothing.kind": "syntax"}, "syntactic"),
        ({"smoothing.kind": "uniform", "smoothing.alpha": 2}, r"smoothing\.alpha"),
        ({"model.heads": 3}, "heads"),
        ({"train.devices": 3}, "batch"),
        ({"probes.names": "usa"}, "uas"),
        ({"probes.names": "pairs"}, r"probes\.pairs"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(dataset, tmp_path, settings, message):
    with pytest.raises(syntaxjax.UserError, match=message):
        syntaxjax.train(config_for(dataset, settings), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "settings", [{"smoothing.kind": "syntactic"}, {"attention_penalty.weight": 0.1}]
)
def test_a_syntactic_loss_needs_annotation(dataset, tmp_path, settings):
    text = write(tmp_path / "raw.txt", "\n".join(SENTENCES * 20))
    syntaxjax.prepare(text, tmp_path / "raw", tokenizer=dataset, workers=1)
    with pytest.raises(syntaxjax.UserError, match="--parser"):
        syntaxjax.train(config_for(tmp_path / "raw", settings), tmp_path / "run")


def test_a_setting_with_no_effect_gets_a_warning(caplog):
    validate(syntaxjax.load_config("mlm:tiny", {"data.path": "somewhere", "smoothing.alpha": 0.5}))
    assert "smoothing.alpha has no effect, because the loss smoothing is off" in caplog.text
    validate(syntaxjax.load_config("mlm:tiny", {"data.path": "somewhere", "model.rotary_base": 9}))
    assert "rotary_base has no effect, because this run's family does not have it" in caplog.text


def test_a_config_file_takes_a_variant(tmp_path):
    source = "import syntaxjax\ndef get_config(seed):\n"
    source += "    return syntaxjax.load_config('mlm:tiny', {'seed': seed})\n"
    assert syntaxjax.load_config(f"{write(tmp_path / 'mine.py', source)}:7").seed == 7


def test_a_config_file_may_return_plain_keys(tmp_path):
    file = write(tmp_path / "mine.py", "def get_config():\n    return {'train.steps': 7}\n")
    config = syntaxjax.load_config(str(file))
    assert (config.train.steps, config.model.layers) == (7, 2)


def test_resolving_a_config_changes_neither_it_nor_the_users_copy(dataset):
    editable = config_for(dataset, {"train.words": 2000})
    config = validate(editable)
    resolved = set_up_run(config).config
    assert editable.train.steps == config.train.steps == 4 < resolved.train.steps
    with pytest.raises(AttributeError):
        resolved.train.steps = 1
