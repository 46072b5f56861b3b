"""Comparing models on the same items: `compare`, published series, and reference rows."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from support import command, config_for, write

import syntaxjax
from syntaxjax.cli.main import main
from syntaxjax.evaluation.compare import paired_difference
from syntaxjax.evaluation.measurement import Measurement
from syntaxjax.runs.series import open_series
from syntaxjax.storage import hub
from syntaxjax.storage.records import read_records


def test_the_paired_interval_covers_the_true_difference():
    random, paradigms = np.random.default_rng(0), [list(range(20)), list(range(20, 100))]
    outcomes = random.choice(
        4, (2000, 100), p=[0.55, 0.15, 0.05, 0.25]
    )  # both, first, second, none
    found = [paired_difference(x < 2, x % 2 == 0, paradigms)["interval"] for x in outcomes]
    low, high = np.transpose(found)
    assert np.mean((low < 0.1) & (high > 0.1)) == pytest.approx(0.95, abs=0.015)


def test_compare_gives_each_models_own_accuracy_and_their_differences(
    masked, causal, synthetic, capsys
):
    models = masked.name, causal.name, masked.name
    flags = "compare", "--models", *models, "--pairs", str(synthetic[2]), "--limit", "3"
    result = command(capsys, *flags)
    first, second = (
        syntaxjax.minimal_pairs(each, synthetic[2], limit=3) for each in (masked, causal)
    )
    assert [row["scoring"] for row in result["models"]] == ["original", "causal", "original"]
    assert result["models"][1]["interval"] == pytest.approx(second["interval"])
    across, same, _ = result["differences"]
    assert across["difference"] == pytest.approx(second["accuracy"] - first["accuracy"])
    assert same["interval"][0] < same["difference"] == 0 < same["interval"][1]
    for row in result["phenomena"][::2]:
        own, baseline = (
            each["phenomena"][row["phenomenon"]]["accuracy"] for each in (second, first)
        )
        assert row["difference"] == pytest.approx(own - baseline)

    assert (
        main([*flags, "--probes", "anisotropy", "--text", str(synthetic[1]), "--sentences", "4"])
        == 0
    )
    printed = capsys.readouterr().out
    assert "do not cover the choice of seed" in printed
    assert f"{syntaxjax.anisotropy(causal, synthetic[1], limit=4)['anisotropy']:.4f}" in printed
    with pytest.raises(syntaxjax.UserError, match="--treebank"):
        syntaxjax.compare([masked, causal], synthetic[2], probes="uas")


@pytest.mark.slow
def test_compare_marks_results_that_are_of_other_items(dataset, synthetic, tmp_path, capsys):
    def trained(name, dataset, length):
        keys = {"train.steps": 1, "model.layers": 1, "data.sequence_length": length}
        return syntaxjax.train(config_for(dataset, keys), tmp_path / name).name

    syntaxjax.prepare(synthetic[0], tmp_path / "d", dev=synthetic[1], vocab_size=410, workers=1)
    models = [trained("long", dataset, 64), trained("short", dataset, 12)]
    models.append(trained("other_pieces", tmp_path / "d", 64))
    text = write(tmp_path / "text.txt", "1 2 3")  # as many tokens for both tokenizers
    flags = ["--pairs", synthetic[2], "--limit", 1, "--probes", "uas,perplexity", "--sentences", 9]
    flags = ["compare", "--models", *models, *flags, "--treebank", synthetic[1], "--text", text]
    rows = command(capsys, *flags)["probes"]
    uas, perplexity = rows[::2], rows[1::2]
    assert uas[0]["words"] == uas[2]["words"] > uas[1]["words"]
    fewer = f"words: {uas[1]['words']}, against {uas[0]['words']}"
    assert [row["not_comparable"] for row in uas] == ["", fewer, ""]
    assert [row["not_comparable"] for row in perplexity] == ["", "", "another tokenizer"]
    assert main(list(map(str, flags))) == 0
    assert f"not comparable ({fewer})" in capsys.readouterr().out


@pytest.fixture
def suite(tmp_path):
    regions = '[{"region_number": 1, "content": "Birds fly."}]'
    item = f'{{"conditions": [{{"condition_name": "a", "regions": {regions}}}]}}'
    return write(tmp_path / "s.json", f'{{"predictions": ["(1;%a%) > 0"], "items": [{item}]}}')


@pytest.fixture
def exports(causal, tmp_path):
    syntaxjax.export(causal, tmp_path / "series", all_checkpoints=True)
    return tmp_path / "series"


def test_a_folder_of_exports_has_the_curves_of_its_run(
    causal, exports, synthetic, caplog, tmp_path
):
    options = {"pairs": synthetic[2], "limit": 2}
    run = shutil.copytree(causal.name, tmp_path / "run")
    ours, theirs = (syntaxjax.track(each, "pairs", **options) for each in (run, exports))
    assert [(r["step"], r["accuracy"]) for r in theirs] == [
        (r["step"], r["accuracy"]) for r in ours
    ]
    assert (exports / "probes" / "figures" / "pairs_over_time.png").stat().st_size
    assert syntaxjax.onsets(exports)["onsets"] == syntaxjax.onsets(run)["onsets"]
    assert "same weights" not in caplog.text

    shutil.copy(exports / "step_20" / "model.safetensors", exports / "step_40")
    again = syntaxjax.track(exports, "pairs", **options)
    assert f"step_40 has the same weights as {exports / 'step_20'}" in caplog.text
    assert again[2]["accuracy"] == again[1]["accuracy"]
    assert len(read_records(exports / "probes" / "results.jsonl")) == 5  # one was measured again


def test_revisions_are_fetched_by_name_and_ordered_by_their_numbers(
    exports, tmp_path, monkeypatch, capsys
):
    branches, find_file = {"chck_10M": "step_60", "chck_2M": "step_20"}, hub.find_file

    def served(name, file):
        return find_file(str(exports / branches[name.removeprefix("lab/model@")]), file)

    monkeypatch.setattr(hub, "find_file", served)
    flags = "--model", "lab/model", "--revisions", "chck_10M,chck_2M", "--out", tmp_path / "out"
    result = command(capsys, "track", *flags, "--probes", "weight_norm")
    norms = [syntaxjax.weight_norm(f"lab/model@chck_{n}M")["weight_norm"] for n in (2, 10)]
    assert result["headlines"] == [
        {"step": words, "weight_norm": norm} for words, norm in zip((2e6, 1e7), norms, strict=True)
    ]
    for revisions, message in (
        (["main"], "does not say when"),
        (["step1", "chck_1M"], "others words"),
    ):
        with pytest.raises(syntaxjax.UserError, match=message):
            open_series("lab/model", revisions)


def test_a_revisions_number_is_read_whole():
    names = ["7", "step_20k", "step1.5K", "step_10_000", "step3000-tokens4B", "checkpoint-500"]
    assert list(open_series("lab/model", names).checkpoints) == [7, 500, 1500, 3000, 10_000, 20_000]
    with pytest.raises(syntaxjax.UserError, match="does not say when"):
        open_series("lab/model", ["step12b"])


def test_the_same_weights_in_another_class_are_measured_again(exports, synthetic):
    def scoring():
        return syntaxjax.track(exports, "pairs", pairs=synthetic[2], limit=1, revisions=["step_20"])

    first, config = scoring()[0], exports / "step_20" / "config.json"
    config.write_text(config.read_text().replace("gelu_new", "relu"))
    assert scoring()[0]["series"] != first["series"]


@pytest.mark.slow
def test_the_probes_that_all_leaves_out_run_over_a_series_by_name(exports, dataset, suite):
    options = {"treebank": dataset, "files": [f"syntaxgym={suite}"], "revisions": "step_60"}
    found = syntaxjax.track(exports, "structural,linear", limit=6, **options)
    assert [each["probe"] for each in found] == ["structural", "linear", "syntaxgym"]
    assert all(0 < each[each["headline"]["key"]] <= 1 and each["interval"] for each in found)


def test_a_series_of_format_version_1_opens():
    folder = Path(__file__).parents[1] / "stored" / "v1" / "series"
    assert syntaxjax.onsets(folder)["onsets"]["capability"]["points"] == 4


@pytest.mark.slow
def test_a_report_has_reference_rows_and_further_probes(
    masked, exports, suite, synthetic, tmp_path, monkeypatch, quick_reports
):
    run, reference = shutil.copytree(masked.name, tmp_path / "run"), str(exports / "step_60")
    options = {"probes": ["structural", "linear"], "files": {"syntaxgym": suite}, "limit": 2}
    made = syntaxjax.report(
        run, tmp_path / "r", pairs=synthetic[2], references=[reference], **options
    )
    rows = {row["measure"]: row for row in made["summary"] if row["verdict"] == "reference"}
    expected = {
        "Minimal-pair accuracy (%)": syntaxjax.minimal_pairs(reference, synthetic[2], limit=2)[
            "accuracy"
        ],
        "Structural probe UUAS (%)": syntaxjax.structural_probe(
            reference, masked.run.dataset().path, limit=20, control=False
        )["uuas"],
        "SyntaxGym accuracy (%)": 1,
    }
    assert {name: rows[name]["mean"] / 100 for name in expected} == pytest.approx(expected)
    assert rows["Minimal-pair accuracy (%)"]["caveat"] == "scoring: causal, and the arms' original"
    assert "Held-out cross-entropy (nats)" not in rows
    assert Path(reference).name in Path(made["report"]).read_text()

    with monkeypatch.context() as patch:
        patch.setattr(Measurement, "run", None)  # nothing is measured again
        assert syntaxjax.report(run, tmp_path / "r")["summary"] == made["summary"]
    suite.write_text(suite.read_text().replace(">", "<"))
    again = syntaxjax.report(run, tmp_path / "r")["summary"]
    assert [row["mean"] for row in again if row["measure"].startswith("SyntaxGym")] == [0, 0]
