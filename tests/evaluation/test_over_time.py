import shutil

import numpy as np
import pytest
from support import command, write

import syntaxjax
from syntaxjax.config.catalogue import Catalogue
from syntaxjax.evaluation import measurement
from syntaxjax.evaluation.request import Request, trackable
from syntaxjax.storage.records import read_records, write_json, write_records
from syntaxjax.storage.results import REQUEST_VERSION

STEPS = np.arange(0, 60_001, 1000)
SIGMOID = 1 / (1 + np.exp(-(STEPS - 25_000) / 1500))


def test_the_onset_of_a_sigmoid():
    onset = syntaxjax.find_onset(STEPS, SIGMOID, 5000)
    assert (onset["step"], onset["clear"], onset["at_edge"]) == (22_000, True, False)
    assert onset["second_difference"] == pytest.approx(0.55779, abs=1e-5)
    assert syntaxjax.find_onset(STEPS, 6 - 3 * SIGMOID, 5000, falling=True)["step"] == 22_000
    assert syntaxjax.find_onset(STEPS, 6 - 3 * SIGMOID, 5000)["step"] == 28_000


def test_a_straight_line_has_no_onset_and_a_slight_bend_is_not_clear():
    steps = np.array([0, 1, 3, 10, 30, 100])
    onset = syntaxjax.find_onset(steps, steps / 7, 2)
    assert (onset["step"], onset["clear"]) == (None, False)
    # The real jump comes before the first step that this window can try.
    onset = syntaxjax.find_onset([0, 4, 10, 20, 30, 40], [0, 0, 1, 1, 1, 1.01], 10)
    assert (onset["step"], onset["between"], onset["clear"]) == (30, [20, 40], False)


@pytest.fixture
def run(masked, tmp_path):
    return shutil.copytree(masked.run.path, tmp_path / "run")


def test_the_onsets_of_a_run(run):
    records = []
    delayed = [np.roll(SIGMOID, points) * (1000 * points < STEPS) for points in (0, 2, 3, 4)]
    for step, value, beyond, margin, accuracy in zip(STEPS, *delayed, strict=True):
        pairs = {"accuracy": accuracy, "margin": margin}
        records += [
            {"step": step, "probe": "uas", "series": "a", "uas": value},
            {"step": step, "probe": "pairs", "series": "b", **pairs},
            {"step": step, "probe": "beyond_offsets", "series": "d", "beyond": beyond},
            {"step": step, "attention_penalty_weight": 0.1},
            {"step": step, "dev_cross_entropy": 6 - 3 * value},
        ]
    other_data = {"step": 40_000, "probe": "uas", "series": "c", "uas": -5}
    write_records(run / "metrics.jsonl", [*records, other_data])
    found = syntaxjax.onsets(run, window=5000)["onsets"]
    steps = {name: onset["step"] for name, onset in found.items()}
    assert steps == {
        "structure": 22_000,
        "beyond_offsets": 24_000,
        "margin": 25_000,
        "capability": 26_000,
        "alternative_strategy": 22_000,
    }


def test_a_longer_curve_that_the_last_report_left_out_has_no_onset(run):
    later = np.roll(SIGMOID, 4) * (STEPS > 4000)
    curves = {"faulty": (STEPS, SIGMOID), "corrected": (STEPS[:-1], later[:-1])}
    lines = [
        {"step": step, "probe": "pairs", "series": series, "accuracy": value}
        for series, (steps, values) in curves.items()
        for step, value in zip(steps, values, strict=True)
    ]
    write_records(run / "metrics.jsonl", lines)
    (run / "probes").mkdir(exist_ok=True)
    last = {"format_version": REQUEST_VERSION, "step": 60_000, "request": Request().as_record()}

    def onset(outdated):
        record = last | {"series": {}, "outdated": outdated, "dataset": {}}
        write_json(run / "probes" / "request.json", record)
        return syntaxjax.onsets(run, window=5000)["onsets"]["capability"]["step"]

    assert onset(outdated=[]) == 22_000
    assert onset(outdated=["faulty"]) == 26_000


def test_sampling_error_seldom_makes_a_clear_onset_and_hides_no_large_one(run):
    generator, pairs = np.random.default_rng(0), 2000

    def is_clear(accuracies):
        drawn = generator.binomial(pairs, accuracies) / pairs
        lines = [{"step": n, "accuracy": value} for n, value in zip(STEPS, drawn, strict=True)]
        write_records(
            run / "metrics.jsonl", [r | {"probe": "pairs", "pairs": pairs} for r in lines]
        )
        return syntaxjax.onsets(run, window=5000)["onsets"]["capability"]["clear"]

    assert (
        sum(is_clear(np.full(len(STEPS), 0.5)) for _ in range(200)) <= 20
    )  # 10 at most, on average
    assert all(is_clear(0.5 + 0.4 * SIGMOID) for _ in range(20))


@pytest.mark.slow
def test_every_probe_runs_over_the_checkpoints_once(run, synthetic, capsys, monkeypatch):
    arguments = ("track", "--model", run, "--pairs", synthetic[2], "--limit", 8)
    first = command(capsys, *arguments)["headlines"]
    assert [row["step"] for row in first] == [0, 20, 40, 60]
    on_request = {"structural", "linear", "syntaxgym", "reading_times", "babylm"}
    on_request |= {"ablation", "erasure", "patching", "das", "hierarchy"}
    usual = trackable(Catalogue()).keys() - on_request
    assert all(row.keys() == {"step", "pairs.margin", *usual} for row in first)
    assert all(None not in row.values() for row in first)
    assert first[1]["uas"] == syntaxjax.attention_uas(run / "checkpoints" / "20", limit=8)["uas"]
    assert first[0]["cka"] == pytest.approx(1)
    of_probes = {"structure", "beyond_offsets", "capability", "margin"}
    assert set(syntaxjax.onsets(run)["onsets"]) == of_probes
    monkeypatch.setattr(measurement, "load_checkpoint", lambda *_: pytest.fail("measured again"))
    assert command(capsys, *arguments)["headlines"] == first


def test_changed_data_and_a_cut_line_are_measured_again(run, tmp_path):
    text, results = write(tmp_path / "text.txt", "Birds fly."), run / "probes" / "results.jsonl"
    before = syntaxjax.track(run, "perplexity", text=text)
    results.write_text(results.read_text()[:-20])
    assert syntaxjax.track(run, "perplexity", text=text) == before
    after = syntaxjax.track(run, "perplexity", text=write(text, "Dogs sing."))
    assert after[-1]["perplexity"] != before[-1]["perplexity"]
    assert len(read_records(results)) == 8


def test_reordered_pairs_under_a_limit_are_measured_again(run, tmp_path):
    rows = [
        "Birds fly.,Birds fly and the old dogs sleep.",
        "Birds fly and the old dogs sleep.,Birds fly.",
    ]
    accuracies = []
    for order in (rows, rows[::-1]):
        pairs = write(tmp_path / "pairs.csv", "\n".join(["good,bad", *order]))
        accuracies.append(syntaxjax.track(run, "pairs", pairs=pairs, limit=1)[-1]["accuracy"])
    assert accuracies == [1, 0]
