"""A design's primary measure, its arms' probe arguments, its own data, and the time it takes."""

import functools
import shutil
import threading
from concurrent import futures

import pytest
from support import SMALL, write

import syntaxjax
from syntaxjax.evaluation.final import measure_run
from syntaxjax.evaluation.request import Request
from syntaxjax.runs.series import open_run
from syntaxjax.storage.study_folder import read_study
from syntaxjax.studies import running
from syntaxjax.studies.forecast import estimates, in_words
from syntaxjax.studies.own_data import made_once

WITHOUT_START = {"probe_arguments": {"pairs": {"scoring": "causal_no_bos"}}}


def design_for(dataset, **more):
    overrides = SMALL | {"data.path": str(dataset)}
    return {"config": "causal:tiny", "overrides": overrides, "seeds": [0]} | more


def test_arms_share_a_run_and_a_primary_that_changes_is_marked(
    dataset, synthetic, quick_reports, tmp_path, monkeypatch
):
    arms = {"plain": {}, "no_start": WITHOUT_START}
    design = design_for(dataset, arms=arms, primary="pairs", pairs=synthetic[2])
    result = syntaxjax.study(design, tmp_path)
    assert result["failed"] == []
    assert result["summary"][1]["difference"] is not None
    assert "causal_no_bos" in result["summary"][1]["caveat"]
    run = tmp_path / "plain" / "seed_0"
    assert list(tmp_path.glob("*/*/run.json")) == [run / "run.json"]
    study = read_study(tmp_path)
    for trial, scoring in zip(study.trials, ("causal", "causal_no_bos"), strict=True):
        request, arguments = Request.from_record(study.request), trial.outcome()["probe_arguments"]
        measured = measure_run(open_run(trial.run), request, arguments=arguments)
        assert list(measured.results) == ["pairs"]
        expected = syntaxjax.minimal_pairs(run, synthetic[2], scoring=scoring)
        assert measured.results["pairs"].values["margin"] == pytest.approx(expected["margin"])
        (curve,) = measured.history.curves("pairs").values()
        assert {step: x.values["scoring"] for step, x in curve.items()} == {0: scoring, 4: scoring}

    monkeypatch.setattr(running, "report", lambda *arguments, **options: {})
    relabelled = {"name": "pairs", "label": "Grammar (%)"}
    for primary, is_late in (("loss", True), (None, True), (relabelled, False)):
        syntaxjax.study(design | {"primary": primary}, tmp_path, arms=["plain"])
        assert read_study(tmp_path).primary_is_late == is_late


def test_shards_keep_a_shared_run_together(dataset, jobs, tmp_path):
    design = design_for(dataset, arms={"plain": {}, "no_start": WITHOUT_START}, seeds=[0, 1])
    syntaxjax.study(design, tmp_path, shard="1/2")
    assert [str(done.trial) for done in jobs] == ["plain, seed 1", "no_start, seed 1"]


def test_with_a_primary_only_named_probes_run(dataset, jobs, tmp_path):
    config = write(tmp_path / "c.py", "def get_config(): return {'probes.names': 'uas,anisotropy'}")
    design = design_for(dataset, config=str(config), arms={"plain": {}}, primary="perplexity")
    syntaxjax.study(design, tmp_path / "out", probes=["uas"])
    (done,) = jobs
    assert (done.request.probes, done.request.only_named) == (["perplexity", "uas"], True)
    assert done.config.probes.names == "uas,perplexity"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"primary": "blimp"}, "A measure is 'blimp'"),
        ({"primary": "syntaxgym"}, "--files syntaxgym=PATH"),
        ({"primary": "perplexity", "measures": ["pairs.margin"]}, "--pairs"),
        ({"primary": {"name": "loss", "last": 3}}, "eval.every"),
        ({"arms": {"a": {"probe_arguments": {"pears": {}}}}}, "Did you mean pairs"),
        ({"arms": {"a": {"probe_arguments": {"pairs": {"limit": 3}}}}}, "An argument for pairs"),
        ({"arms": {"a": {"probe_arguments": {"pairs": {"scoring": "mntp"}}}}}, "causal_no_bos"),
        ({"arms": {"a": {"probe_arguments": {"scoring": "causal"}}}}, "must be like"),
        ({"arms": {"a": WITHOUT_START}, "primary": "loss"}, "is not measured"),
        ({"data": "data/mine"}, "data.path"),
    ],
)
def test_a_bad_design_is_refused_and_writes_nothing(dataset, tmp_path, change, message):
    with pytest.raises(syntaxjax.UserError, match=message):
        syntaxjax.study(design_for(dataset, arms={"a": {}}) | change, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def copy_dataset(folder, source, calls, fails=None):
    with calls.open("a") as file:
        file.write("called\n")
    shutil.copytree(source, folder / "dataset")  # it refuses to write over an earlier copy
    if fails and fails.exists():
        raise KeyboardInterrupt
    return {"overrides": {"data.path": folder / "dataset", "train.steps": 9, "model.layers": 1}}


def test_own_data_is_made_once_and_again_after_a_kill(dataset, jobs, tmp_path):
    calls, fails, out = tmp_path / "calls", write(tmp_path / "fails", ""), tmp_path / "out"
    make = functools.partial(copy_dataset, source=dataset, calls=calls, fails=fails)
    design = {"arms": {"plain": {}}, "overrides": SMALL, "seeds": [0], "data": make}
    with pytest.raises(KeyboardInterrupt):
        syntaxjax.study(design, out)
    fails.unlink()
    syntaxjax.study(design, out)
    syntaxjax.study(design, out.rename(tmp_path / "moved"))
    syntaxjax.study(design, tmp_path / "other", overrides={"data.path": dataset})
    assert calls.read_text().count("called") == 2
    config = jobs[1].config
    assert config.data.path.startswith(str(tmp_path / "moved" / "data"))
    assert (config.train.steps, config.model.layers) == (SMALL["train.steps"], 1)


def test_commands_that_start_together_make_data_once_for_each_recipe(dataset, tmp_path):
    together = threading.Barrier(4)

    def command(calls):
        make = functools.partial(copy_dataset, source=dataset, calls=tmp_path / calls)
        together.wait()
        return made_once(tmp_path / "out", make)["overrides"]["data.path"]

    with futures.ThreadPoolExecutor(4) as threads:
        paths = list(threads.map(command, "aaab"))
    assert paths[0] == paths[1] == paths[2] != paths[3]
    assert (tmp_path / "a").read_text() == (tmp_path / "b").read_text() == "called\n"


def test_the_time_left_leaves_out_the_first_compilation():
    """Half was done before. After 30 seconds of compiling, the rest takes 1,000."""
    now, said = [0.0], []

    def ends_within(seconds):
        now[0] += seconds
        return now[0] >= 1030

    def share_done():
        return 0.5 + max(0, now[0] - 30) / 2000

    for left in estimates(share_done, ends_within, lambda: now[0]):
        said.append(now[0])
        assert now[0] + left == pytest.approx(1030)
    assert said[0] < 40
    assert 2 <= len(said) <= 5
    assert list(map(in_words, (0.2, 100, 1000, 9000))) == [
        "1 second",
        "100 seconds",
        "17 minutes",
        "2.5 hours",
    ]
