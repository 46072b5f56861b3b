"""A probe that is written outside the package, and the example's study."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import SENTENCES, SMALL, command, write

import syntaxjax
from syntaxjax.studies import job

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_idea.py"
LABEL = "Nearest word is a tree neighbour (%)"
WITH_A_FIGURE = """
    def figures(self, arms):
        from matplotlib.figure import Figure

        axes = Figure().add_subplot()
        axes.bar([arm.name for arm in arms], [arm.results[0]["share"] for arm in arms])
        yield syntaxjax.Plot("neighbours", "Seed 0.", axes)


def get_study"""


def test_the_example_is_short_and_uses_public_names_only():
    source = EXAMPLE.read_text()
    used = set(re.findall(r"syntaxjax\.(\w+)", source))
    assert used <= set(syntaxjax.__all__) and "from syntaxjax" not in source
    assert len(source.splitlines()) < 120


def test_word_states_are_the_means_of_the_pieces_states(causal, tmp_path):
    line = "{}\t{}\t_\tX\t_\t_\t{}\tdep\t_\t_\n".format
    trees = line(1, "Unbelievable", 2) + line(2, "dogs", 3) + line(3, "sleep", 0)
    (found,) = syntaxjax.word_states(causal, write(tmp_path / "t.conllu", trees), attention=True)
    (pieces,) = syntaxjax.activations(causal, ["Unbelievable dogs sleep"], attention=True)
    first = slice(1, 1 + len(causal.tokenizer.encode(["Unbelievable"])[0]))
    assert first.stop > 2
    np.testing.assert_allclose(
        found.hidden[:, 0], pieces["hidden_states"][:, first].mean(1), atol=1e-5
    )
    own = pieces["attention"][:, :, first, first].sum(-1).mean(-1)
    np.testing.assert_allclose(found.attention[:, :, 0, 0], own, atol=1e-5)
    assert (found.heads.tolist(), found.distances[0].tolist()) == ([1, 2, -1], [0, 1, 2])


def test_it_runs_in_eval_with_its_flags_and_control_and_in_track(masked, tmp_path, capsys):
    run = shutil.copytree(masked.run.path, tmp_path / "run")
    flags = "--components", EXAMPLE, "--model", run, "--limit", 9
    last, first = (
        command(capsys, "eval", "tree_neighbours", *flags, f"--layer={n}") for n in (-1, 0)
    )
    assert last["share"] != first["share"]
    tracked = command(capsys, "track", *flags, "--probes=tree_neighbours")["headlines"]
    shares = [row["tree_neighbours"] for row in tracked]
    assert (shares[0], shares[-1]) == (last["untrained_share"], last["share"])


@pytest.mark.slow
def test_the_examples_study_gives_its_probe_a_row_a_curve_and_a_verdict(
    dataset, few_probes, tmp_path, capsys, monkeypatch
):
    source = EXAMPLE.read_text().replace("\n\ndef get_study", WITH_A_FIGURE)
    design, out = write(tmp_path / "examples" / "own_idea.py", source), tmp_path / "study"
    keys = SMALL | {"data.path": dataset, "probes.every": 2, "probes.limit": 9}
    flags = [f"--config.{key}={value}" for key, value in keys.items()]
    flags += ["--design", design, "--out", out, "--limit=1", "--seeds=0,1"]

    def rows(result):
        return [row for row in result["summary"] if row["measure"] == LABEL]

    first = rows(command(capsys, "study", *flags))
    assert [(row["arm"], row["seeds"]) for row in first] == [("baseline", 2), ("tree_distance", 2)]
    assert first[1]["low"] <= first[1]["difference"] <= first[1]["high"]
    assert first[0]["control"] is not None
    figures = {path.stem for path in (out / "report" / "figures").iterdir()}
    assert figures >= {"tree_neighbours_over_time", "neighbours"}
    assert "tree_distance.weight=0.5" in (out / "report" / "index.html").read_text()
    assert rows(syntaxjax.report(out, tmp_path / "without_its_code")) == first

    monkeypatch.setattr(job, "train", lambda *_: pytest.fail("trained again"))
    write(design, source.replace("hits / words", "hits / words / 2"))
    assert rows(command(capsys, "study", *flags))[0]["mean"] == pytest.approx(first[0]["mean"] / 2)
    write(design, source.replace("jnp.abs(", "jnp.square("))
    refused = syntaxjax.study(design, out, overrides=keys, seeds=[0, 1], limit=1)["failed"]
    assert [each["run"] for each in refused] == ["tree_distance, seed 0", "tree_distance, seed 1"]


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ('"share": hits', '"shares": hits', "its headline, share"),
        ("states[None, :]", "states[None, :, :1, 0]", r"idea\.py, line \d+: IndexError"),
        ('needs = ("treebank",)', 'needs = ("trees",)', "must be one of"),
    ],
)
def test_a_mistake_in_it_is_named(masked, tmp_path, before, after, message):
    file = write(tmp_path / "idea.py", EXAMPLE.read_text().replace(before, after))
    run = shutil.copytree(masked.run.path, tmp_path / "run")
    with pytest.raises(syntaxjax.UserError, match=message):
        syntaxjax.track(run, "tree_neighbours", limit=9, components=file)


OF_TEXT = """
import syntaxjax


class Surprise(syntaxjax.Probe):
    name = "surprise"
    needs = ("text",)

    def measure(self, model, data=None, limit=None):
        sentences = syntaxjax.read_sentences(model, data, limit=limit)
        return {"scores": syntaxjax.score_sentences(model, sentences)}
"""


def test_it_reads_text_and_cannot_score_a_files_name(causal, tmp_path, capsys):
    run = shutil.copytree(causal.run.path, tmp_path / "run")
    text = write(tmp_path / "text.txt", "\n".join(SENTENCES))
    file = write(tmp_path / "probe.py", OF_TEXT)
    flags = "--components", file, "--model", run, "--data", text, "--limit", 2
    expected = syntaxjax.score_sentences(causal, SENTENCES[:2])
    assert command(capsys, "eval", "surprise", *flags)["scores"] == pytest.approx(expected)

    write(file, OF_TEXT.replace("(model, sentences)", "(model, data)"))
    with pytest.raises(syntaxjax.UserError, match="is a file's name"):
        syntaxjax.track(run, "surprise", text=[str(text)], components=file)
