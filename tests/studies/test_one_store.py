"""Tables, curves and controls come from one store, which is keyed by what a probe has read."""

import csv
import shutil

import pytest
from support import SMALL, config_for, write

import syntaxjax
from syntaxjax.probes import results
from syntaxjax.storage.records import read_json, read_records, write_json

pytestmark = pytest.mark.usefixtures("quick_reports")

TINY = SMALL | {"model.layers": 1, "train.steps": 2}
CURVES = {"probes.names": "pairs", "probes.every": 1, "probes.pairs_limit": 5}
PAIRS, ANISOTROPY = "Minimal-pair accuracy (%)", "Anisotropy (x 100)"
# A model that has hardly trained prefers the shorter sentence.
SHORT, LONG = "Go.", "The old woman near the river reads."
COUNTING_PROBE = """
import syntaxjax

class Counting(syntaxjax.Probe):
    name = "counting"
    headline = syntaxjax.Headline("norm", "Norm")

    def measure(self, model):
        with open({log!r}, "a") as file:
            print(model.step, file=file)
        return {{"norm": syntaxjax.weight_norm(model, control=False)["weight_norm"]}}
"""


def pairs_file(path, right, wrong):
    rows = [f"{SHORT},{LONG} {n}" for n in range(right)]
    rows += [f"{LONG} {n},{SHORT}" for n in range(wrong)]
    return write(path, "\n".join(["good,bad", *rows]))


def design_for(dataset, keys=None, **more):
    overrides = TINY | {"data.path": dataset} | (keys or {})
    return {"arms": {"plain": {}}, "overrides": overrides, "seeds": [0], "limit": 20} | more


def rows(result, measure):
    return {row["arm"]: row for row in result["summary"] if row["measure"] == measure}


def accuracy(result):
    return rows(result, PAIRS)["plain"]["mean"]


def curve(report, measure=PAIRS):
    with (report / "tables" / "curves.csv").open() as file:
        points = [row for row in csv.DictReader(file) if row["measure"] == measure]
    return [(int(point["step"]), float(point["value"])) for point in points]


@pytest.fixture(scope="module")
def wrong_way_round(dataset, tmp_path_factory, quick_reports):
    """A study with curves, of pairs that were read in the wrong order."""
    folder = tmp_path_factory.mktemp("wrong")
    pairs = write(folder / "pairs.txt", f"{SHORT}\n{LONG}\n")
    result = syntaxjax.study(
        design_for(dataset, CURVES), folder / "s", pairs=pairs, order="bad_first"
    )
    assert accuracy(result) == 0 and curve(folder / "s" / "report") == [(0, 0), (1, 0), (2, 0)]
    return folder / "s"


@pytest.mark.parametrize("correction", ["order", "another file"])
def test_curves_follow_corrected_pairs(wrong_way_round, dataset, tmp_path, correction):
    study = shutil.copytree(wrong_way_round, tmp_path / "study")
    named = {"order": "good_first"}
    if correction == "another file":
        named = {"pairs": pairs_file(tmp_path / "corrected.csv", right=1, wrong=0)}
    result = syntaxjax.study(design_for(dataset, CURVES), study, **named)
    assert accuracy(result) == 100
    assert curve(study / "report") == [(0, 100), (2, 100)]  # step 1 has no checkpoint
    assert any(
        note.startswith("The curve of pairs was measured on other") for note in result["notes"]
    )
    assert list(syntaxjax.draw(study, "pairs_over_time").lines[0].get_ydata()) == [100, 100]

    if correction == "another file":  # the old curve stays out when neither can be checked
        named["pairs"].unlink()
        shutil.rmtree(study / "plain" / "seed_0" / "checkpoints")
        assert accuracy(syntaxjax.report(study, tmp_path / "report")) == 100
        assert curve(tmp_path / "report") == [(0, 100), (2, 100)]


def test_a_curve_of_the_designs_own_pairs_stays_and_is_named(dataset, tmp_path):
    of_curves = pairs_file(tmp_path / "dev.csv", right=0, wrong=1)
    design = design_for(dataset, CURVES | {"probes.pairs": of_curves})
    result = syntaxjax.study(design, tmp_path / "s", pairs=pairs_file(tmp_path / "test.csv", 1, 0))
    assert accuracy(result) == 100 and curve(tmp_path / "s" / "report") == [(0, 0), (1, 0), (2, 0)]
    assert f"that the design names, {of_curves}" in " ".join(result["notes"])

    design["overrides"]["probes.pairs"] = pairs_file(tmp_path / "corrected.csv", right=1, wrong=1)
    assert accuracy(syntaxjax.study(design, tmp_path / "s")) == 100
    assert curve(tmp_path / "s" / "report") == [(0, 50), (2, 50)]


def test_a_curve_follows_a_probes_edited_files(causal, tmp_path):
    regions = '[{"region_number": 1, "content": "Birds fly."}]'
    item = f'{{"conditions": [{{"condition_name": "a", "regions": {regions}}}]}}'
    suite = write(tmp_path / "s.json", f'{{"predictions": ["(1;%a%) > 0"], "items": [{item}]}}')
    run, files = shutil.copytree(causal.name, tmp_path / "run"), {"syntaxgym": suite}
    assert syntaxjax.track(run, "syntaxgym", files=files)[-1]["accuracy"] == 1
    write(suite, suite.read_text().replace(">", "<"))
    syntaxjax.report(run, tmp_path / "report", files=files, limit=1)
    assert curve(tmp_path / "report", "SyntaxGym accuracy (%)") == [(n, 0) for n in (0, 20, 40, 60)]


def test_a_series_is_drawn_on_the_pairs_that_were_last_tracked(causal, tmp_path, monkeypatch):
    drawn = {}

    def files(plot):
        drawn[plot.name] = set(plot.axes.lines[0].get_ydata())
        return {}

    monkeypatch.setattr(syntaxjax.Plot, "files", files)
    syntaxjax.export(causal, tmp_path / "series", all_checkpoints=True)
    pairs = write(tmp_path / "pairs.txt", f"{SHORT}\n{LONG}\n")
    for order in ("good_first", "bad_first", "good_first"):
        lines = syntaxjax.track(tmp_path / "series", "pairs", pairs=pairs, order=order)
        assert drawn.pop("pairs_over_time") == {100 * line["accuracy"] for line in lines}
        assert drawn.pop("pairs_margin_over_time") == {line["margin"] for line in lines}


@pytest.mark.parametrize("change", ["frame", "mask"])
def test_a_published_model_with_other_special_tokens_is_measured_again(masked, tmp_path, change):
    folder = tmp_path / "series" / "step_1"
    syntaxjax.export(masked, folder)
    (before,) = syntaxjax.track(folder.parent, "weight_norm")
    assert syntaxjax.track(folder.parent, "weight_norm") == [before]
    if change == "frame":
        tokenizer = read_json(folder / "tokenizer.json")
        single = tokenizer["post_processor"]["single"]
        single.insert(0, single[0])
        write_json(folder / "tokenizer.json", tokenizer)
    else:
        config = read_json(folder / "tokenizer_config.json")
        write_json(folder / "tokenizer_config.json", config | {"mask_token": config["pad_token"]})
    (after,) = syntaxjax.track(folder.parent, "weight_norm")
    assert after["inputs"]["weights"] == before["inputs"]["weights"]
    assert after["series"] != before["series"]


def test_edited_pairs_are_measured_without_being_named_again(dataset, tmp_path):
    design, study, pairs = design_for(dataset), tmp_path / "study", tmp_path / "pairs.csv"
    first = syntaxjax.study(design, study, pairs=pairs_file(pairs, right=7, wrong=5))
    assert accuracy(first) == pytest.approx(58.3, abs=0.05)
    pairs_file(pairs, right=5, wrong=7)
    assert accuracy(syntaxjax.study(design, study)) == pytest.approx(41.7, abs=0.05)
    pairs_file(pairs, right=3, wrong=1)
    assert accuracy(syntaxjax.report(study, tmp_path / "report")) == 75

    write(pairs, "good,bad\n")
    with pytest.raises(syntaxjax.UserError, match="--pairs"):
        syntaxjax.report(study, tmp_path / "report")
    pairs.unlink()
    result = syntaxjax.report(study, tmp_path / "report")
    assert accuracy(result) == 75 and "The pairs are no longer at" in " ".join(result["notes"])

    pairs_file(pairs, right=1, wrong=0)
    shutil.rmtree(study / "plain" / "seed_0" / "checkpoints")
    result = syntaxjax.report(study, tmp_path / "report")
    assert accuracy(result) == 75 and "seed 0, has no weights" in " ".join(result["notes"])


def test_pairs_in_memory_are_remembered_with_their_prefixes(causal, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    run = shutil.copytree(causal.name, tmp_path / "run")
    pairs = [{"prefix": "The dogs", "continuation_good": "sleep.", "continuation_bad": "sleeps."}]
    syntaxjax.report(run, tmp_path / "report", pairs=pairs, limit=1)
    stored = read_records(run / "probes" / "results.jsonl")
    (line,) = (line for line in stored if line["probe"] == "pairs")
    assert line["data_hash"] == syntaxjax.minimal_pairs(causal, pairs)["data_hash"]
    whole = [("The dogs sleep.", "The dogs sleeps.")]
    assert line["data_hash"] != syntaxjax.minimal_pairs(causal, whole)["data_hash"]


@pytest.mark.slow
def test_arms_with_other_training_text_are_compared_on_what_they_share(
    dataset, other_dataset, synthetic, tmp_path
):
    arms = {"plain": {}, "other": {"data.path": other_dataset}}
    design = design_for(dataset, {"probes.names": "uas"}, arms=arms, limit=2)
    design["probes"] = ["uas", "beyond_offsets", "perplexity", "frequency_direction", "structural"]
    result = syntaxjax.study(design, tmp_path, pairs=synthetic[2])
    of_other = [row for row in result["summary"] if row["arm"] == "other"]
    assert len(of_other) == 9
    apart = {row["measure"] for row in of_other if row["verdict"] == "not comparable"}
    # One reads the training text's counts, and the other is fitted on its trees.
    assert apart == {"Frequency direction (held-out r)", "Structural probe UUAS (%)"}
    labels = [line.get_label() for line in syntaxjax.draw(tmp_path, "uas_over_time").lines[:2]]
    assert labels == ["plain", "other"]


@pytest.mark.slow
def test_arms_with_other_held_out_text_or_trees_are_not_compared_on_those(
    dataset, synthetic, tmp_path
):
    trees = synthetic[1].read_text()
    changed = {"trees": trees.replace("\tnsubj\t", "\tobj\t"), "text": trees.replace("The", "A")}
    arms = {"plain": {}}
    for name, dev in changed.items():
        dev = write(tmp_path / name / synthetic[1].name, dev)
        syntaxjax.prepare(
            synthetic[0], tmp_path / name / "d", dev=dev, tokenizer=dataset, workers=1
        )
        arms[name] = {"data.path": tmp_path / name / "d"}
    result = syntaxjax.study(
        design_for(dataset, arms=arms, limit=1, probes=["uas"]), tmp_path / "s"
    )
    apart = {
        (r["arm"], r["measure"]) for r in result["summary"] if r["verdict"] == "not comparable"
    }
    every = {row["measure"] for row in result["summary"]}
    assert apart == {("trees", "Attention UAS (%)"), *(("text", measure) for measure in every)}


def test_the_untrained_control_is_measured_once_for_the_same_weights(
    dataset, tmp_path, monkeypatch
):
    measured, untrained_model = [], results.untrained_model
    monkeypatch.setattr(
        results,
        "untrained_model",
        lambda model: measured.append(model.name) or untrained_model(model),
    )
    calls = tmp_path / "calls.txt"
    file = write(tmp_path / "counting.py", COUNTING_PROBE.format(log=str(calls)))
    arms = {"plain": {}, "fast": {"optimizer.learning_rate": 0.05}}
    arms["short"] = {"data.sequence_length": 8}  # the same weights, which read text in other parts
    design, study = design_for(dataset, arms=arms, components=[file], limit=1), tmp_path / "study"
    syntaxjax.study(design, study, shard="0/3")
    result = syntaxjax.study(design, study)
    assert measured == [str(study / arm / "seed_0") for arm in ("plain", "short")]
    assert calls.read_text().split() == ["2", "0", "2", "2", "0"]

    measured.clear()
    syntaxjax.report(study, tmp_path / "report", limit=2, components=file)
    assert len(measured) == 2
    for arm in arms:
        alone = syntaxjax.anisotropy(study / arm / "seed_0", limit=10)
        assert rows(result, ANISOTROPY)[arm]["control"] == 100 * alone["untrained_anisotropy"]
        stored = read_records(study / arm / "seed_0" / "probes" / "results.jsonl")[0]
        del alone["model"]
        assert {key: stored[key] for key in alone} == alone


def test_a_failure_is_not_stored(dataset, tmp_path):
    run = syntaxjax.train(config_for(dataset, TINY), tmp_path / "run").name
    file = write(tmp_path / "counting.py", COUNTING_PROBE.format(log=str(tmp_path / "calls")))
    write(file, file.read_text().replace('{"norm":', '{"failed": "part 2", "norm":'))
    result = syntaxjax.report(run, tmp_path / "report", components=file, limit=1)
    assert "counting failed: part 2" in " ".join(result["notes"])
    stored = read_records(tmp_path / "run" / "probes" / "results.jsonl")
    assert [line["probe"] for line in stored] == ["anisotropy"]
