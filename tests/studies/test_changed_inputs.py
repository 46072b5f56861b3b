"""A command is repeated with a small change. No figure may be of other inputs than it claims."""

import json
import shutil

import pytest
from support import SMALL, config_for, logged, write
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import syntaxjax
from syntaxjax.cli.main import main
from syntaxjax.config.catalogue import Catalogue
from syntaxjax.evaluation.request import Request
from syntaxjax.reports.arms import collect
from syntaxjax.reports.figures import figures_by_section
from syntaxjax.runs import export
from syntaxjax.storage.records import read_json, read_records
from syntaxjax.studies import job

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_reports")]

ARMS = {"plain": {}, "smooth": {"smoothing.kind": "syntactic"}}
TINY = SMALL | {"model.layers": 1, "train.steps": 2, "checkpoint.keep_state": (1,)}
PAIRS, LOSS = "Minimal-pair accuracy (%)", "Held-out cross-entropy (nats)"
ANISOTROPY = "Anisotropy (x 100)"


def rows(result, measure):
    return {row["arm"]: row for row in result["summary"] if row["measure"] == measure}


@pytest.fixture(scope="module")
def finished(dataset, synthetic, tmp_path_factory, quick_reports):
    folder = tmp_path_factory.mktemp("finished")
    design = {"arms": ARMS, "overrides": TINY | {"data.path": dataset}, "seeds": [0, 1], "limit": 2}
    return design, folder, syntaxjax.study(design, folder, pairs=synthetic[2])


@pytest.fixture
def design(finished):
    return finished[0]


@pytest.fixture
def study(finished, tmp_path):
    return shutil.copytree(finished[1], tmp_path / "study")


@pytest.fixture
def first(finished):
    return finished[2]


@pytest.fixture
def untrainable(monkeypatch):
    monkeypatch.setattr(job, "train", lambda *_: pytest.fail("trained again"))


@pytest.mark.parametrize("change", ["limit", "pairs"])
def test_a_seed_that_was_measured_otherwise_is_not_averaged_in(study, first, tmp_path, change):
    other = {"limit": 5} if change == "limit" else {"pairs": [("Birds fly.", "Birds flies.")]}
    syntaxjax.report(study / "plain" / "seed_0", tmp_path / "one", **other)
    assert syntaxjax.report(study, tmp_path / "whole")["summary"] == first["summary"]

    syntaxjax.report(study / "plain" / "seed_0", tmp_path / "one", **other)
    for seed in (0, 1):  # so that neither can be measured again
        shutil.rmtree(study / "plain" / f"seed_{seed}" / "checkpoints")
    found = rows(syntaxjax.report(study, tmp_path / "whole"), PAIRS)
    assert (found["plain"]["mean"], found["smooth"]["verdict"]) == (None, "not comparable")
    assert "alike" in found["plain"]["verdict"]


@pytest.mark.parametrize("seeds", [[0], [5]])
def test_an_arm_is_not_continued_or_extended_under_another_length(
    study, design, first, untrainable, seeds
):
    result = syntaxjax.study(design, study, overrides={"train.steps": 4}, seeds=seeds)
    assert "train.steps=2 (now 4)" in result["failed"][0]["error"]
    assert syntaxjax.report(study, study / "report")["summary"] == first["summary"]


def test_runs_of_other_lengths_say_so_beside_each_verdict(study, design, dataset, tmp_path):
    longer = design | {"arms": {"plain": {}, "longer": {"train.steps": 3}}, "seeds": [0]}
    result = syntaxjax.study(longer, study)
    caveats = [row["caveat"] for row in result["summary"] if row["arm"] == "longer"]
    assert set(caveats) == {"trained for 3 steps, and the baseline for 2"}
    assert (study / "report" / "index.html").read_text().count(caveats[0]) > len(caveats)

    # A run that was lengthened had another learning rate than one that was that long at first.
    lengthened = study / "plain" / "seed_0"
    syntaxjax.train(config_for(dataset, TINY | {"train.steps": 3}), lengthened)
    result = syntaxjax.report([study / "longer" / "seed_0", lengthened], tmp_path / "report")
    assert rows(result, LOSS)["plain"]["verdict"] == "not comparable"
    assert rows(syntaxjax.report(study, tmp_path / "report"), LOSS)["plain"]["mean"] is None


def test_a_curve_is_of_one_measure_when_its_data_changes_on_resuming(dataset, tmp_path):
    text, run = write(tmp_path / "text.txt", "Birds fly."), tmp_path / "run"
    keys = TINY | {"probes.names": "perplexity", "probes.text": text, "probes.every": 1}
    keys |= {"eval.every": 1}
    syntaxjax.train(config_for(dataset, keys), run)
    write(text, "The old dogs sleep.")
    syntaxjax.train(config_for(dataset, keys | {"train.steps": 4, "eval.tokens": 40}), run)
    sections = figures_by_section(collect(run, None, Request(limit=1)), Catalogue())
    assert len(sections["Over training"]) == 2
    for plot in sections["Over training"]:
        assert list(plot.axes.lines[0].get_xdata()) == [0, 1, 2]
        assert "left out" in plot.caption
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    for name in ("dev_cross_entropy", "perplexity/perplexity"):
        assert [event.step for event in board.Scalars(f"{name} (2)")] == [3, 4]


def test_a_branch_from_elsewhere_is_refused_and_a_moved_parent_is_not(study, dataset, tmp_path):
    def branch(parent, step=1):
        keys = {"train.steps": 3, "train.branch_from": parent / "checkpoints" / str(step)}
        return syntaxjax.train(config_for(dataset, TINY | keys), tmp_path / "branch")

    branch(study / "plain" / "seed_0")
    for other in ((study / "plain" / "seed_0", 2), (study / "smooth" / "seed_0", 1)):
        with pytest.raises(syntaxjax.UserError, match=r"other weights in train\.branch_from"):
            branch(*other)
    assert branch((study / "plain" / "seed_0").rename(tmp_path / "moved")).step == 3


def test_a_pretrained_model_that_has_changed_is_refused(study, dataset, tmp_path):
    parent = study / "plain" / "seed_0"
    config = config_for(dataset, TINY | {"model.pretrained": parent})
    syntaxjax.train(config, tmp_path / "run")
    shutil.rmtree(parent / "checkpoints" / "2")
    with pytest.raises(syntaxjax.UserError, match=r"other weights in model\.pretrained"):
        syntaxjax.train(config, tmp_path / "run")


def test_a_moved_dataset_is_found_and_nothing_is_lost(
    study, design, first, dataset, tmp_path, untrainable
):
    for record in study.glob("*/seed_?/run.json"):
        record.write_text(record.read_text().replace(str(dataset), str(tmp_path / "gone")))
    lost = syntaxjax.report(study, tmp_path / "report", limit=1)
    assert not rows(lost, ANISOTROPY) and "no longer at" in " ".join(lost["notes"])
    assert syntaxjax.report(study, tmp_path / "report")["summary"] == first["summary"]

    moved = {"data.path": shutil.copytree(dataset, tmp_path / "moved")}
    result = syntaxjax.study(design, study, overrides=moved, limit=1, arms=["plain"])
    direct = [
        syntaxjax.anisotropy(run, limit=10)["anisotropy"] for run in study.glob("smooth/seed_?")
    ]
    assert rows(result, ANISOTROPY)["smooth"]["mean"] == pytest.approx(50 * sum(direct))


def test_arms_and_seeds_that_are_not_repeated_stay(study, design, first, untrainable):
    assert syntaxjax.study(design, study, arms=["smooth"], seeds=[1])["summary"] == first["summary"]
    assert len(read_json(study / "study.json")["runs"]) == 4


def test_fine_tuned_seeds_and_tasks_that_are_not_repeated_stay(masked, tmp_path):
    for task in ("SST-2", "CoLA"):
        for split in ("train", "dev"):
            write(
                tmp_path / task / f"{split}.tsv", "sentence\tlabel\nBirds fly.\t0\nDogs sing.\t1\n"
            )
    options = {"model": masked, "data": tmp_path, "out": tmp_path / "out", "epochs": 1}
    both = syntaxjax.finetune(**options, task="sst2", seeds=[0, 1])["sst2"]
    one = syntaxjax.finetune(**options, task="sst2", seeds=[0])["sst2"]
    assert one["other_seeds"] == {"seed 1": both["metrics"]["seed 1"]}
    assert read_json(tmp_path / "out" / "results.json")["sst2"] == both
    syntaxjax.finetune(**options, task="cola")
    stored = read_json(tmp_path / "out" / "results.json")
    assert stored["other_tasks"]["sst2"]["metrics"] == both["metrics"]


def test_without_its_baseline_a_report_gives_no_verdict(study, tmp_path):
    for note in study.glob("plain/seed_*.json"):
        note.write_text(json.dumps(read_json(note) | {"status": "failed", "error": "OOM"}))
    result = syntaxjax.report(study, tmp_path / "report")
    assert {row["verdict"] for row in result["summary"]} == {"no baseline"}
    assert result["baseline"] == "plain" and "baseline, plain, has no" in result["notes"][0]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention_penalty.release_step", 9),
        ("attention_penalty.changes", "((1,0.5),(9,0))"),
        ("optimizer.warmup_steps", 9),
        ("optimizer.decay_steps", 9),
        ("checkpoint.keep_state", "(1,9)"),
        ("train.profile", "(8,9)"),
    ],
)
def test_a_step_past_the_end_gets_a_warning(tmp_path, capsys, key, value):
    keys = {"data.path": tmp_path, "train.steps": 8, "attention_penalty.weight": 1, key: value}
    flags = [f"--config.{name}={each}" for name, each in keys.items()]
    main(["train", "--config=mlm:tiny", f"--workdir={tmp_path / 'run'}", *flags])
    assert f"Warning: {key} names step 9, but the run ends at step 8." in capsys.readouterr().err


def test_seeds_that_each_branch_from_their_own_parent_form_one_arm(study, design, tmp_path):
    parent = "{study}/plain/seed_{seed}/checkpoints/1"
    branched = {"train.branch_from": parent, "optimizer.learning_rate": 0.1}
    result = syntaxjax.study(design | {"arms": {"plain": {}, "branched": branched}}, study)
    assert rows(result, LOSS)["branched"]["paired_seeds"] == 2
    loose = [
        shutil.copytree(run, tmp_path / name)
        for run, name in zip(sorted(study.glob("branched/seed_?")), ("one", "other"), strict=True)
    ]
    assert logged(loose[1])[0] == logged(study / "plain" / "seed_1")[0]
    result = syntaxjax.report(loose, tmp_path / "report")
    assert [(row["arm"], row["seeds"]) for row in rows(result, LOSS).values()] == [("one", 2)]


def test_a_study_with_branches_may_move(study, design, tmp_path, monkeypatch):
    branched = {"train.branch_from": "{study}/plain/seed_0/checkpoints/1"}
    design = design | {"arms": {"plain": {}, "branched": branched}, "seeds": [0]}
    syntaxjax.study(design, study)
    assert logged(study / "branched" / "seed_0") == logged(study / "plain" / "seed_0")
    monkeypatch.setattr(job, "train", lambda *_: pytest.fail("trained again"))
    assert syntaxjax.study(design, study.rename(tmp_path / "moved"))["failed"] == []


def test_an_interrupted_series_of_exports_goes_on(study, tmp_path, monkeypatch):
    run, out, written = study / "plain" / "seed_0", tmp_path / "series", []
    write_weights = export.write_weights

    def interrupted(*arguments):
        written.append(arguments)
        if len(written) == 2:
            raise KeyboardInterrupt
        write_weights(*arguments)

    monkeypatch.setattr(export, "write_weights", interrupted)
    with pytest.raises(KeyboardInterrupt):
        syntaxjax.export(run, out, all_checkpoints=True)
    folders = syntaxjax.export(run, out, all_checkpoints=True)
    assert len(written) == 4 and all((each / "model.safetensors").is_file() for each in folders)
    with pytest.raises(syntaxjax.UserError, match="other weights"):
        syntaxjax.export(study / "plain" / "seed_1", out, all_checkpoints=True)


def test_weights_that_were_made_again_are_measured_again(study, dataset):
    run = study / "plain" / "seed_0"
    before = syntaxjax.track(run, "weight_norm")
    shutil.rmtree(run / "resume" / "2")
    keys = TINY | {"train.steps": 3, "checkpoint.every": 1}
    syntaxjax.train(config_for(dataset, keys), run)
    after = syntaxjax.track(run, "weight_norm")
    again = syntaxjax.weight_norm(run / "checkpoints" / "2")["weight_norm"]
    assert after[:2] == before[:2] and after[2]["weight_norm"] == again != before[2]["weight_norm"]
    stored = read_records(run / "probes" / "results.jsonl")
    assert sum(line["probe"] == "weight_norm" for line in stored) == 5


def test_a_branch_of_a_shorter_run_gets_no_verdict_against_a_fresh_run(study, design):
    longer = {"train.steps": 3}
    parent = {"train.branch_from": study / "plain" / "seed_{seed}"}
    arms = {"fresh": longer, "branched": longer | parent}
    row = rows(syntaxjax.study(design | {"arms": arms, "seeds": [0]}, study), LOSS)["branched"]
    assert row["verdict"] == "not comparable" and "another learning rate" in row["caveat"]


def test_a_removed_run_does_not_lend_its_note_to_the_next(study, design, tmp_path):
    for seed in (0, 1):
        shutil.rmtree(study / "smooth" / f"seed_{seed}")
    diverging = design | {"arms": {"smooth": {"optimizer.learning_rate": 1e30}}, "seeds": [0]}
    assert syntaxjax.study(diverging, study)["failed"]
    assert list(rows(syntaxjax.report(study, tmp_path / "report"), LOSS)) == ["plain"]


def test_a_finished_study_is_measured_again_on_other_held_out_text(study, design, first):
    more = syntaxjax.study(design, study, overrides={"eval.tokens": 900}, seeds=[0, 1])
    assert rows(more, LOSS)["plain"]["mean"] != rows(first, LOSS)["plain"]["mean"]
    assert len(logged(study / "plain" / "seed_0")) == 2
    assert syntaxjax.study(design, study)["summary"] == first["summary"]


def test_another_order_of_the_stored_pairs_is_measured(study, tmp_path):
    run, pairs = (
        study / "plain" / "seed_0",
        write(tmp_path / "pairs.txt", "Go.\nThe old dogs sleep.\n"),
    )
    results = [
        syntaxjax.report(run, tmp_path / "report", **options)
        for options in ({"pairs": pairs, "order": "good_first"}, {"order": "bad_first"})
    ]
    assert [rows(result, PAIRS)["plain"]["mean"] for result in results] == [100, 0]


def test_a_finished_study_is_repeated_without_the_model_that_it_started_from(
    study, design, tmp_path
):
    design = design | {"arms": {"more": {"model.pretrained": study / "plain" / "seed_{seed}"}}}
    before = syntaxjax.study(design, tmp_path / "more")
    assert rows(before, LOSS)["more"]["mean"] is not None
    shutil.rmtree(study)
    assert syntaxjax.study(design, tmp_path / "more")["summary"] == before["summary"]


def test_fine_tuning_on_another_split_of_the_same_rows_is_refused(masked, tmp_path):
    every = [(f"Birds fly {n}.", n % 2) for n in range(8)]
    syntaxjax.finetune(masked, every[:4], tmp_path, dev=every[4:], epochs=1)
    with pytest.raises(syntaxjax.UserError, match="another split"):
        syntaxjax.finetune(masked, every[:7], tmp_path, dev=every[7:], epochs=1)
