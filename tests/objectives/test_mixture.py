"""Runs that read several datasets, in turn or mixed."""

import json
import pickle
import random
import shutil
from fractions import Fraction

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from processes import without_times
from support import SMALL, STEP, config_for, pipeline_for, task_for, write

import syntaxjax
from syntaxjax.config.pickling import pickle_with_user_code
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.inference.text import counts_source
from syntaxjax.objectives.mixture import DataShare, DataStage, Mixture
from syntaxjax.runs.mixture_text import mixture_in_words
from syntaxjax.runs.setup import losses_of, set_up_run
from syntaxjax.runs.train import new_record
from syntaxjax.runs.validation import validate
from syntaxjax.studies import job
from syntaxjax.studies.search import _shortened_stages

NO_LOSSES = {"smoothing.kind": "none", "attention_penalty.weight": 0}
BATCH = SMALL["data.batch_size"]
#: Its tags and relations come in another order than the synthetic text's, and some are new.
TREE = "1 wow _ INTJ _ _ 2 discourse _ _\n2 {} _ VERB _ _ 0 root _ _\n3 % _ SYM _ _ 2 obj _ _\n"


@pytest.fixture(scope="module", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


def prepared(text, folder, tokenizer):
    syntaxjax.prepare(text, folder, dev=["Held out."], tokenizer=tokenizer, workers=1)
    return folder


@pytest.fixture(scope="module")
def brackets(dataset, tmp_path_factory):
    """It has no annotation, and none of the main dataset's tokens but the space."""
    draws = random.Random(0)
    lines = [" ".join(draws.choices("()[]", k=draws.randint(2, 9))) for _ in range(60)]
    folder = tmp_path_factory.mktemp("formal")
    return prepared(write(folder / "lines.txt", "\n".join(lines)), folder / "brackets", dataset)


@pytest.fixture(scope="module")
def treebank(dataset, tmp_path_factory):
    folder = tmp_path_factory.mktemp("treebank")
    trees = "\n".join(TREE.format(verb) for verb in ["sang", "ran", "sat", "hid"] * 5)
    return prepared(write(folder / "a.conllu", trees.replace(" ", "\t")), folder / "few", dataset)


def causal_pipeline(dataset, keys=None):
    return pipeline_for(dataset, NO_LOSSES | {"train.steps": 400} | (keys or {}), "causal:tiny")


def texts_of(batch, dataset):
    """Each example's text, by row."""
    decode = Dataset(dataset).tokenizer.decode
    rows = zip(batch["tokens"], np.where(batch["positions"] > 0, batch["segments"], 0), strict=True)
    return [[decode(ids[at == n]).strip() for n in range(1, at.max() + 1)] for ids, at in rows]


def assert_equal(first, second):
    assert first.keys() == second.keys()
    jax.tree.map(np.testing.assert_array_equal, first, second)


@given(st.lists(st.integers(1, 40), min_size=2, max_size=5), st.integers(0, 3))
def test_every_batch_is_full_and_each_share_is_kept(dataset, weights, boundary):
    mixture = Mixture(validate(config_for(dataset)).data, Dataset(dataset))
    mixture.datasets *= len(weights)
    mixture.stages = [DataStage(1, boundary)] if boundary else []
    mixture.shares = [DataShare(n, Fraction(w, sum(weights))) for n, w in enumerate(weights)][1:]
    rows = np.array([mixture.rows_before(boundary + step) for step in range(50)])
    assert rows[0, 1] == rows[0].sum() == boundary * BATCH
    assert np.diff(rows, axis=0).min() >= 0
    assert set(np.diff(rows.sum(axis=1))) == {BATCH}
    wanted = np.outer(np.arange(50) * BATCH, weights) / sum(weights)
    assert abs(rows - rows[0] - wanted).max() < len(weights)


def test_after_a_warm_up_come_the_baselines_batches_and_held_out_text(dataset, brackets):
    alone = causal_pipeline(dataset)
    staged = causal_pipeline(dataset, {"data.stages": f"{brackets}=3"})
    for step in range(3):
        rows = texts_of(staged.batch(step), dataset)
        assert {char for row in rows for text in row for char in text} <= set("()[] ")
        assert_equal(staged.batch(3 + step), alone.batch(step))
    for ours, theirs in zip(staged.held_out_batches(), alone.held_out_batches(), strict=True):
        assert_equal(ours, theirs)


def test_a_dataset_that_is_named_again_goes_on_where_it_stopped(dataset, brackets):
    alone = causal_pipeline(dataset)
    staged = causal_pipeline(dataset, {"data.stages": f"{dataset}=2, {brackets}=3"})
    for step, alone_step in ((1, 1), (3, 2)):
        assert_equal(staged.batch(step), alone.batch(alone_step))


def test_tokens_words_and_epochs_are_those_of_the_batches(dataset, brackets, treebank):
    keys = {"data.stages": f"{brackets}=2", "data.mixture": f"{brackets}=1/4,{treebank}=0.1"}
    pipeline, tokens = causal_pipeline(dataset, keys), np.zeros(3)
    counts = [Dataset(path).train.counts for path in (dataset, brackets, treebank)]
    sizes, words = (np.array([x[name] for x in counts]) for name in ("tokens", "whitespace_words"))
    for step in range(20):
        batch = pipeline.batch(step)
        for (text, *_), positions in zip(texts_of(batch, dataset), batch["positions"], strict=True):
            tokens[1 if text[0] in "()[]" else 2 if "wow" in text else 0] += np.sum(positions > 0)
        progress = pipeline.progress(step + 1)
        assert progress["tokens_seen"] == tokens.sum()
        assert [progress[x] for x in ("epochs", "epochs_1", "epochs_2")] == list(tokens / sizes)
        assert progress["words_seen"] == np.round(tokens / sizes * words).sum()


def test_a_budget_of_words_counts_all_datasets_and_one_of_epochs_the_main(dataset, brackets):
    stage = {"data.stages": f"{brackets}=5"}
    alone, staged = (causal_pipeline(dataset, x | {"train.epochs": 1.0}) for x in ({}, stage))
    assert staged.steps == alone.steps + 5
    seen = [staged.progress(step)["words_seen"] for step in range(10)]
    marks = {"train.words": seen[9] - 1, "checkpoint.words": (seen[3], seen[7] + 1)}
    record = new_record(set_up_run(validate(config_for(dataset, stage | marks, "causal:tiny"))))
    assert record["config"]["train"]["steps"] == 8
    assert list(record["word_checkpoints"].values()) == [3, 7]


def test_the_length_limit_is_the_longest_that_any_dataset_has_given(dataset, brackets):
    keys = {"data.context": "document", "data.short_epochs": 1, "data.short_length": 8}
    pipeline = causal_pipeline(dataset, keys | {"data.stages": f"{brackets}=40"})
    longest = np.maximum.accumulate([pipeline.batch(n)["positions"].max() + 1 for n in range(42)])
    assert pipeline.progress(1)["length_limit"] == 8 >= longest[0]
    assert pipeline.progress(42)["length_limit"] == longest[-1] > 8


def test_hosts_and_worker_processes_make_the_same_rows(dataset, treebank):
    pipeline = pipeline_for(dataset, {"data.mixture": f"{treebank}=0.4", "tag_head.weight": 1})
    whole, is_ours = pipeline.batch(3), np.arange(BATCH) % 3 > 0
    assert_equal(pickle.loads(pickle_with_user_code(pipeline)).batch(3), whole)
    part = pipeline.batch(3, lambda size: is_ours)
    assert not part["segments"][~is_ours].any()
    assert_equal(*({name: x[name][is_ours] for name in x} for x in (part, whole)))


def test_tags_and_relations_are_matched_by_name(dataset, treebank):
    task = task_for(dataset, {"data.stages": f"{treebank}=1", "tag_head.weight": 1}, "causal:tiny")
    context, batch = task.losses.by_name["tag_head"].context, task.pipeline.batch(0)
    own = Dataset(dataset).training_labels("word_tag")
    assert context.tags == (*own, "INTJ", "SYM")
    is_word = batch["tags"] >= 0
    pairs = zip(batch["tags"][is_word], batch["relations"][is_word], strict=True)
    names = {(context.tags[tag], context.relations[relation]) for tag, relation in pairs}
    assert names == {("INTJ", "discourse"), ("VERB", "root"), ("SYM", "obj")}


def test_a_control_has_false_syntax_in_every_dataset(dataset, brackets, treebank):
    keys = {"data.stages": f"{brackets}=1,{treebank}=2", "attention_penalty.weight": 0}
    keys |= {"parent_head.changes": ((1, 1.0),)}
    true = pipeline_for(dataset, keys, "causal:tiny")
    for kind in ("chains", "wrong"):
        false = pipeline_for(dataset, keys | {"data.false_syntax": kind}, "causal:tiny")
        assert_equal(false.batch(0), true.batch(0))
        for step in (1, 2):
            assert (false.batch(step)["parents"] != true.batch(step)["parents"]).any()


def test_datasets_with_and_without_brackets_give_the_same_arrays(dataset, brackets, tmp_path):
    trees = write(tmp_path / "a.mrg", "(S (NN Cats) (VP (VB sang) (NN us)))\n" * 9)
    penn = prepared(trees, tmp_path / "penn", dataset)
    for main, other in ((penn, brackets), (dataset, penn)):
        keys = {"data.stages": f"{other}=1", "treereg.changes": ((1, 1.0),)}
        pipeline = causal_pipeline(main, keys)
        first, second = pipeline.batch(0), pipeline.batch(1)
        assert first.keys() == second.keys()
        assert np.all(first.get("shared_brackets", -1) == -1)


@pytest.mark.parametrize("context", ["sentence", "document"])
def test_held_out_text_in_another_dataset_is_not_trained_on(dataset, tmp_path, caplog, context):
    copies = [x.text for x in Dataset(dataset).dev if len(x.text.split()) >= 8][:3]
    lines = [f"Line {number}." for number in range(90)]
    lines[0], lines[40], lines[-1] = copies[0], copies[1].lower(), copies[2]
    other = prepared(write(tmp_path / "a.txt", "\n".join(lines)), tmp_path / "other", dataset)
    keys = {"data.stages": f"{other}=10", "data.context": context, "data.sequence_length": 64}
    pipeline = causal_pipeline(dataset, keys)
    assert "3 of the 90 sentences" in caplog.text
    assert pipeline.progress(10)["epochs_1"] > 1
    rows = [row for step in range(10) for row in texts_of(pipeline.batch(step), dataset)]
    words = set(" ".join(text for row in rows for text in row).split())
    others = {"Line", *(f"{number}." for number in range(90) if number not in (0, 40, 89))}
    assert words == others if context == "sentence" else {"20.", "60."} < words < others


def test_a_reordered_copy_of_held_out_text_is_found_and_described(dataset, tmp_path):
    copy = next(x.text for x in Dataset(dataset).dev if len(x.text.split()) >= 8)
    other = prepared(["A first line.", copy, "The last line."], tmp_path / "other", dataset)
    syntaxjax.derive(other, tmp_path / "shuffled", reorder="shuffle")
    setup = set_up_run(validate(config_for(dataset, {"data.stages": f"{tmp_path}/shuffled=1"})))
    assert setup.mixture.left_out == [[], [1]]
    assert "shuffled afresh" in " ".join(mixture_in_words(new_record(setup), {}))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data.stages": "{brackets}"}, "must be DATASET=STEP"),
        ({"data.stages": "{brackets}=0"}, "rising steps"),
        ({"data.stages": "{brackets}=1.5"}, "rising steps"),
        ({"data.stages": "{brackets}=2,{treebank}=2"}, "rising steps"),
        ({"data.stages": "{brackets}=5"}, "the run ends at step 4"),
        ({"data.stages": "{brackets}=4"}, "None of the run's 4 steps would read .*dataset"),
        ({"data.stages": "{brackets}=90", "train.words": "500"}, "steps would read"),
        ({"data.stages": "{brackets}/none=2"}, "not a prepared dataset"),
        ({"data.mixture": "{brackets}=nan"}, "must be DATASET=SHARE"),
        ({"data.mixture": "{brackets}=-0.1"}, "above 0"),
        ({"data.mixture": "{brackets}=0.5,{treebank}=0.5"}, "less than 1"),
        ({"data.mixture": "{dataset}=0.5,{treebank}=0.2"}, "leave out data.path"),
        ({"data.mixture": "{brackets}=0.5", "tag_head.weight": "1"}, "needs POS tags.*brackets"),
        ({"data.stages": "{brackets}=2", "treereg.changes": "((1,1),)"}, "needs trees.*brackets"),
    ],
)
def test_a_bad_mixture_is_refused(dataset, brackets, treebank, tmp_path, keys, message):
    paths = {"dataset": dataset, "brackets": brackets, "treebank": treebank}
    config = config_for(dataset, {key: value.format(**paths) for key, value in keys.items()})
    with pytest.raises(syntaxjax.UserError, match=message):
        syntaxjax.train(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_another_tokenizer_held_out_text_alone_and_a_t5_are_refused(dataset, synthetic, tmp_path):
    syntaxjax.prepare(synthetic[1], tmp_path / "own", vocab_size=330, workers=1)
    prepared(synthetic[1], tmp_path / "copy", dataset)
    for name, message in (("own", "prepare --tokenizer"), ("copy", "but for held-out text")):
        with pytest.raises(syntaxjax.UserError, match=message):
            pipeline_for(dataset, {"data.mixture": f"{tmp_path / name}=0.5"})
    with pytest.raises(syntaxjax.UserError, match="step reads one dataset"):
        validate(config_for(dataset, STEP | {"data.stages": f"{dataset}=1"}, "step:tiny"))


def test_a_run_resumes_and_branches_exactly_across_a_boundary(
    dataset, brackets, treebank, tmp_path
):
    def config(first=brackets, step=3, **more):
        keys = {"data.stages": f"{first}={step}", "data.mixture": f"{treebank}=0.3"}
        keys["z_loss.weight"] = 0.01
        return config_for(dataset, keys | {"train.steps": 6, "checkpoint.keep_state": 2} | more)

    whole, run = syntaxjax.train(config(), tmp_path / "whole"), tmp_path / "run"
    fingerprints = [Dataset(path).manifest["fingerprint"] for path in (brackets, treebank)]
    assert [other["fingerprint"] for other in whole.run.other_datasets] == fingerprints
    assert losses_of(whole.run).by_name["z_loss"].context.tags[-2:] == ("INTJ", "SYM")
    assert "main dataset" in counts_source(None, whole)["counts"]

    shutil.copytree(whole.run.path, run)
    for series in ("resume", "checkpoints"):
        shutil.rmtree(run / series / "6")
    with pytest.raises(syntaxjax.UserError, match=r"data.stages=.*=3 \(now .*=4\)\. Restore"):
        syntaxjax.train(config(step=4), run)
    moved = shutil.copytree(brackets, tmp_path / "moved")
    assert_equal(syntaxjax.train(config(moved), run).params, whole.params)
    assert without_times(run) == without_times(whole.run.path)
    origin = {"train.branch_from": f"{run}/checkpoints/2"}
    assert_equal(syntaxjax.train(config(**origin), tmp_path / "branch").params, whole.params)

    shutil.rmtree(moved)
    shutil.copytree(treebank, moved)
    with pytest.raises(syntaxjax.UserError, match=r"other text in data\.stages"):
        syntaxjax.train(config(moved), run)

    syntaxjax.export(whole, tmp_path / "exported")
    card = (tmp_path / "exported" / "README.md").read_text()
    words = sum(Dataset(x).train.counts["whitespace_words"] for x in (dataset, brackets, treebank))
    assert "with rows mixed in: 30% from the dataset `few`" in card
    assert f"together had {words:,} words" in card


@pytest.mark.slow
def test_a_study_compares_a_staged_arm_with_its_baseline(
    dataset, brackets, tmp_path, quick_reports, monkeypatch
):
    design = {"overrides": SMALL | {"data.path": dataset}, "seeds": [0, 1], "limit": 2}
    arms = {"baseline": {}, "warm_up": {"data.stages": f"{brackets}=2"}}
    assert syntaxjax.study(design | {"arms": arms}, tmp_path / "study")["failed"] == []
    folder = tmp_path / "study" / "report"
    rows = json.loads((folder / "report.json").read_text())["summary"]
    assert {row["p"] is None for row in rows if row["arm"] == "warm_up"} == {False}
    methods = (folder / "methods.txt").read_text()
    assert "the model read the dataset brackets until step 2, then the main text." in methods
    assert "warm_up (data.stages=brackets=2)" in methods

    monkeypatch.setattr(job, "train", None)  # a repeat trains nothing, though a dataset has moved
    moved = shutil.copytree(brackets, tmp_path / "moved")
    arms["warm_up"] = {"data.stages": f"{moved}=2"}
    assert syntaxjax.study(design | {"arms": arms}, tmp_path / "study")["failed"] == []


def test_a_shorter_search_has_shorter_stages():
    assert _shortened_stages("a/{seed}=100, b=300", 0.25) == {"data.stages": "a/{seed}=25,b=75"}
