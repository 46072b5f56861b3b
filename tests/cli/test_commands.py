import importlib
import inspect
import json
import re
import subprocess
import sys

import pytest
from support import SMALL, command, logged, write

import syntaxjax
from syntaxjax.cli.main import COMMANDS, main
from syntaxjax.cli.tables import render, render_comparison, render_report
from syntaxjax.config.shipped import SHIPPED, shipped_class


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
    shared = {"json", "components", "ablate", "ablate_with", "ablate_data"}
    assert flags - shared == inspect.signature(function).parameters.keys() - shared
    assert ("ablate" in flags) == (name != "ablation")


def modules_after(*arguments):
    """Those that a new process has imported when the command has ended well."""
    code = (
        "import atexit, sys, syntaxjax.cli.main as m\n"
        "atexit.register(lambda: print('\\n', *sys.modules))\n"
        "sys.exit(m.main())"
    )
    done = python("-c", code, *arguments)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.splitlines()[-1].split())


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_help_does_not_load_jax(flag):
    assert "jax" not in modules_after(flag)


def test_prepare_does_not_load_jax(synthetic, tmp_path):
    flags = "--input", synthetic[1], "--out", tmp_path, "--vocab_size=400", "--workers=1"
    assert "jax" not in modules_after("prepare", *flags)


def test_eval_imports_only_the_probe_that_is_named():
    imported = modules_after("eval", "weight_norm", "--help")
    assert shipped_class("probe", "weight_norm").__module__ in imported
    assert shipped_class("probe", "syntaxgym").__module__ not in imported


def test_making_the_flags_leaves_the_devices_alone():
    """`train` joins the other hosts, and `compile` chooses the CPU, after their flags are read."""
    code = (
        "import jax, syntaxjax.cli.main as m\n"
        "for name in m.COMMANDS: m.build_parser([name])\n"
        "jax.config.update('jax_num_cpu_devices', 3)  # an error once a backend has started"
    )
    done = python("-c", code)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(name, capsys):
    with pytest.raises(SystemExit):
        main([name, "--help"])
    assert " ".join(COMMANDS[name].__doc__.split()) in " ".join(capsys.readouterr().out.split())


ECHO = """{header}
import syntaxjax

class Echo(syntaxjax.Probe):
    name = "echo"
    reads_weights = False

    def measure(self, folder, {arguments}):
        {docstring}
        return dict(data=data, limit=limit, layer=layer, rates=rates, run=run)
"""
POSTPONED = """from __future__ import annotations
from typing import TYPE_CHECKING, Any
if TYPE_CHECKING:
    from collections.abc import Sequence
print("A file may print.")
"""


@pytest.mark.parametrize(
    ("header", "arguments", "docstring", "rates"),
    [
        ("", "data, limit, layer=-1, rates=1.0, run=True", "", 0.5),
        ("", "data, limit, layer=-1, rates='', run=True", '"""Args:\n    no colon"""', "0.5"),
        (
            POSTPONED,
            "data: Any, limit: int | None, layer: int | None = None, "
            "rates: Sequence[float] | None = None, run: bool = True, **more: Unknown",
            "",
            [0.5],
        ),
    ],
    ids=["bare", "malformed docstring", "postponed annotations"],
)
def test_a_users_probe_gets_typed_flags(tmp_path, capsys, header, arguments, docstring, rates):
    source = ECHO.format(header=header, arguments=arguments, docstring=docstring)
    flags = ["--components", write(tmp_path / "echo.py", source), "--model", tmp_path]
    flags += ["--data", "a", "b", "--layer=2", "--rates=0.5", "--no-run"]
    result = command(capsys, "eval", "echo", *flags)
    assert result == {"data": ["a", "b"], "limit": None, "layer": 2, "rates": rates, "run": False}


def test_a_users_docstring_is_the_help_of_the_flags(tmp_path, capsys):
    docstring = '"""Args:\n            layer: 5% of\n                them.\n        """'
    source = ECHO.format(header="", arguments="layer=-1", docstring=docstring)
    with pytest.raises(SystemExit):
        main(["eval", "echo", "--help", "--components", str(write(tmp_path / "echo.py", source))])
    assert "--layer N 5% of them. Default: -1." in " ".join(capsys.readouterr().out.split())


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
        ("report --runs {run} --out {tmp}/out --labels plain", "ARM=TEXT"),
        ("generate --model {run}", "--text --data"),
        ("eval heads --model {run}", "--components FILE"),
        ("tarin", "train"),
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


def test_tables_keep_a_users_text_as_text():
    shown = render({"words": [{"word": "1e5", "count": 1}, {"word": " 007", "count": None}]})
    assert shown.splitlines() == [
        "words",
        "  word      count",
        "  1e5           1",
        "   007  undefined",
    ]


def test_a_comparison_marks_the_row_that_is_not_comparable():
    headline = {"key": "uas", "control": "floor", "comparable": [], "may_differ": []}
    first = {"probe": "uas", "model": "a", "uas": 0.5, "headline": headline, "not_comparable": ""}
    second = first | {"model": "b", "not_comparable": "words: 2, against 3"}
    assert render_comparison({"probes": [first, second]}).splitlines() == [
        "uas",
        "  model     uas  verdict",
        "  a      0.5000",
        "  b      0.5000  not comparable (words: 2, against 3)",
    ]


def test_a_report_has_a_table_for_each_measure_with_the_columns_that_it_fills():
    baseline = {"measure": "UAS", "arm": "a", "seeds": 2, "mean": 1.0, "verdict": "baseline"}
    baseline |= dict.fromkeys(("difference", "low", "high", "corrected_p", "caveat"))
    baseline |= {"detectable": None, "missing": "", "power": "", "exploratory": False}
    other = baseline | {"arm": "b", "difference": 0.5, "verdict": "unclear"}
    result = {"report": "a.html", "notes": [], "summary": [baseline, other], "controls": [baseline]}
    result |= {"primary": "uas", "answer": "No evidence.", "power": "It needs 9 seeds."}
    assert render_report(result).splitlines() == [
        "UAS",
        "  arm  seeds    mean  difference  verdict",
        "  a        2  1.0000              baseline",
        "  b        2  1.0000      0.5000  unclear",
        "",
        "UAS, against controls",
        "  arm  seeds    mean  verdict",
        "  a        2  1.0000  baseline",
        "",
        "No evidence. It needs 9 seeds.",
        "",
        "Report:  a.html",
    ]


@pytest.mark.slow
def test_the_demo_reports_which_rule_each_arm_uses(quick_reports, tmp_path, capsys, monkeypatch):
    """One seed of two steps, in this process."""
    demo = importlib.import_module("syntaxjax.studies.demo")
    study, small = demo.study, {"seeds": [0], "limit": 8, "parallel": 1}

    def shortened(design, folder, overrides, **options):
        overrides = overrides | {"model.layers": 2, "train.devices": 1, "probes.limit": 8}
        return study(f"{design},lines=500", folder, overrides=overrides, **options | small)

    monkeypatch.setattr(demo, "study", shortened)
    result = command(capsys, "demo", "--out", tmp_path, "--steps", 2)
    first = [(row["measure"], row["arm"]) for row in result["summary"][:2]]
    assert first == [("Generalisation accuracy (%)", arm) for arm in ("baseline", "tree_planting")]
    measures = {row["measure"] for row in result["summary"]}
    assert {"Seeds that generalise (%)", "In-distribution accuracy (%)"} <= measures
    assert result["methods"].count("500 training lines of question formation, in which 2% of") == 1
    assert len(logged(tmp_path / "tree_planting" / "seed_0", "tree_planting")) == 1
