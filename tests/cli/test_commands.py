import importlib
import inspect
import json
import re
import subprocess
import sys

import pytest
from support import SMALL, command, write

import syntaxjax
from syntaxjax.cli.main import main
from syntaxjax.cli.tables import render
from syntaxjax.config.shipped import SHIPPED, shipped_class
from syntaxjax.training.program import _CPU_OPTIONS


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)


@pytest.mark.parametrize(
    "name", [n for n in SHIPPED["probe"] if shipped_class("probe", n).commands]
)
def test_a_probes_flags_are_the_arguments_of_a_public_function(name, capsys):
    function = shipped_class("probe", name).measure
    assert getattr(syntaxjax, function.__name__) is function
    with pytest.raises(SystemExit):
        main(["eval", name, "--help"])
    flags = set(re.findall(r"^  --(\w+)", capsys.readouterr().out, re.MULTILINE))
    assert flags == {*inspect.signature(function).parameters, "json", "components"}


def test_help_does_not_load_jax():
    code = "import sys, syntaxjax.cli.main as m; m.build_parser(); sys.exit('jax' in sys.modules)"
    assert python("-c", code).returncode == 0


def test_prepare_train_eval_and_export(synthetic, tmp_path, capsys):
    data, run = tmp_path / "data", tmp_path / "run"
    made = command(capsys, "prepare", "--input", synthetic[0], "--out", data, "--vocab_size", 400)
    assert sum(part["sentences"] for part in made["parts"].values()) == 1200
    flags = [f"--config.{key}={value}" for key, value in SMALL.items()]
    arguments = ["train", "--config=mlm:tiny", f"--workdir={run}", "--config.data.path", data]
    code = "import sys, syntaxjax.cli.main as m; status = m.main(); "
    code += "sys.exit(status or bool({'spacy', 'tensorflow_datasets'} & set(sys.modules)))"
    trained = python("-c", code, *arguments, *flags, "--json")
    assert trained.returncode == 0, trained.stderr
    assert json.loads(trained.stdout)["step"] == 4
    assert main(["eval", "uas", "--model", str(run), "--limit", "3"]) == 0
    assert "offset floor" in capsys.readouterr().out
    command(capsys, "export", "--model", run, "--out", tmp_path / "model")
    assert (tmp_path / "model" / "model.safetensors").is_file()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("prepare --input {tmp}/none.txt --out {tmp}/out", "no such file"),
        ("prepare --input {tmp}/file.txt --out {tmp}/file.txt/out", "file.txt"),
        ("train --config=mlm:huge --workdir={tmp}/out", "tiny"),
        ("train --config=mlm:tiny --workdir={tmp}/out --config.seed", "needs a value"),
        ("eval uas --model {run}/checkpoints/7", "only at"),
        ("eval uas --model {run} --limit 0", "limit"),
        ("eval pairs --model {run}", "--data"),
        ("eval context --model {run} --seed -1", "seed"),
        ("eval perplexity --model {run} --data {run}", "is a run"),
        ("eval perplexity --model {run} --data {tmp}/file.txt --encoding base64", "encoding"),
        ("eval weight_norm --model {tmp}/file.txt", "is a file"),
        ("eval perplexity --model {tmp}/none", "none"),
        ("eval onsets --model {run}", "syntaxjax track"),
        ("track --model {tmp}", "not a run"),
        ("finetune --model {run} --data {tmp} --task sst3 --out {tmp}/out", "sst2"),
        ("demo --out {tmp}", "not empty"),
    ],
)
def test_a_mistake_is_one_line_and_a_failure(masked, tmp_path, capsys, arguments, message):
    write(tmp_path / "file.txt", "Some text.\n" * 9)
    assert main(arguments.format(tmp=tmp_path, run=masked.run.path).split()) == 1
    output = capsys.readouterr()
    assert output.out == ""
    assert output.err.splitlines()[-1].startswith("Error: ")
    assert message in output.err.splitlines()[-1]


def test_tables_show_undefined_values_and_no_control_characters():
    shown = render({"bias": None, "groups": {"a\x1b[2J": {"share": 0.5, "pairs": 1200}}})
    assert shown.splitlines() == [
        "bias  undefined",
        "",
        "groups",
        "             share  pairs",
        "  a\\x1b[2J  0.5000  1,200",
    ]


@pytest.mark.slow
def test_the_demo_learns(tmp_path, capsys, monkeypatch):
    """Each arm has one seed, and the T5 is cut short."""
    demo = importlib.import_module("syntaxjax.studies.demo")
    study, short = demo.study, {"train.steps": 2}

    def shortened(design, folder, **options):
        return study(design | {"seeds": [0]}, folder, **options)

    monkeypatch.setitem(_CPU_OPTIONS, "xla_backend_optimization_level", 3)  # worth it for this long
    monkeypatch.setattr(demo, "study", shortened)
    monkeypatch.setattr(demo, "_T5", demo._T5 | short)
    result = command(capsys, "demo", "--out", tmp_path)
    loss, accuracy, uas = result["scores"].values()
    assert result["data"] == "synthetic"
    assert loss["trained"] < loss["baseline"] - 1
    assert accuracy["trained"] > max(accuracy["untrained"], accuracy["baseline"]) + 0.05
    assert uas["trained"] > uas["untrained"] + 0.15
    over_false_syntax = {row["measure"]: row["difference"] for row in result["controls"]}
    assert over_false_syntax["UAS beyond fixed offsets (%)"] > 20
