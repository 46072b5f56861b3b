"""A loss that is written outside the package."""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.sparse import csgraph
from scipy.special import log_softmax, softmax
from support import BOTH_LOSSES, SENTENCES, SMALL, STEP, command, config_for, logged, write

import syntaxjax
from syntaxjax.cli.train import config_of
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.hardware.compilation import planned, step_flops
from syntaxjax.losses.base import Words
from syntaxjax.objectives import task as packed
from syntaxjax.training.train_step import weighted_sum

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_idea.py"
OWN = {"components": EXAMPLE, "tree_distance.weight": 0.5, "tree_distance.rank": 4}
OWN |= {"train.steps": 6, "checkpoint.keep_state": (3,)}


class Looks(syntaxjax.WeightedLoss):
    """Asks for everything, and shows what it saw as terms that are only logged."""

    name = "looks"

    def reads(self):
        every = ["tags", "heads", "relations", "depths", "distances"]
        return syntaxjax.Reads(
            hidden=[0, -1],
            attention=[-1],
            queries_and_keys=[1],
            heads=[1],
            logits=True,
            words=every,
        )

    def terms(self, params, seen):
        self.seen = seen
        return syntaxjax.LossTerm(1.0, 0.5)


def trainer_of(dataset, settings, name="mlm:tiny"):
    with planned(config_for(dataset, settings, name), jax.devices()[:1]) as setup:
        return setup.trainer


@pytest.fixture(scope="module")
def trained(dataset, tmp_path_factory):
    return syntaxjax.train(config_for(dataset, OWN), tmp_path_factory.mktemp("own"))


def test_it_is_trained_on_and_its_parameters_stay_out_of_the_model(trained, dataset, tmp_path):
    run = trained.run.path
    expected = np.add(logged(run, "cross_entropy"), np.multiply(0.5, logged(run, "tree_distance")))
    np.testing.assert_allclose(logged(run), expected, rtol=1e-5)
    first, last = (syntaxjax.load_model(run / "checkpoints" / n) for n in "06")
    start, end = (each.loss_params["tree_distance"]["projection"] for each in (first, last))
    assert start.shape == (16, 4) and not np.allclose(start, end)
    np.testing.assert_array_equal(end, trained.loss_params["tree_distance"]["projection"])

    plain = trainer_of(dataset, {}).initial_state({}).params
    jax.tree.map(np.testing.assert_array_equal, first.params, plain)
    sizes = sum(leaf.size for leaf in jax.tree.leaves(plain))
    assert syntaxjax.weight_norm(trained, control=False)["parameters"] == sizes
    (exported,) = syntaxjax.export(run, tmp_path / "model")
    assert "tree_distance" in (exported / "README.md").read_text()


@pytest.mark.parametrize(
    "change",
    [
        {"train.accumulate": 2, "model.remat": True},
        pytest.param({"train.devices": 4, "mesh.fsdp": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_splitting_the_batch_keeps_its_values(trained, dataset, tmp_path, change):
    syntaxjax.train(config_for(dataset, OWN | change), tmp_path)
    for key in ("tree_distance", "gradient_norm"):
        np.testing.assert_allclose(logged(tmp_path, key), logged(trained.run.path, key), rtol=2e-5)


def test_it_resumes_exactly(trained, dataset, tmp_path):
    run = shutil.copytree(trained.run.path, tmp_path / "run")
    shutil.rmtree(run / "resume" / "6")
    resumed = syntaxjax.train(config_for(dataset, OWN), run)
    assert logged(run) == logged(trained.run.path)
    jax.tree.map(np.testing.assert_array_equal, resumed.loss_params, trained.loss_params)


@pytest.mark.slow
def test_a_branch_that_adds_it_equals_the_run_that_scheduled_it(trained, dataset, tmp_path):
    syntaxjax.train(config_for(dataset, OWN | {"tree_distance.weight": 0}), tmp_path / "parent")
    later = OWN | {"tree_distance.weight": 0, "tree_distance.changes": "((3,0.5),)"}
    syntaxjax.train(config_for(dataset, later), tmp_path / "whole")
    branch = OWN | {"train.branch_from": tmp_path / "parent" / "checkpoints" / "3"}
    syntaxjax.train(config_for(dataset, branch), tmp_path / "branch")
    assert len(logged(tmp_path / "branch", "tree_distance")) == 3
    np.testing.assert_allclose(logged(tmp_path / "branch"), logged(tmp_path / "whole"), rtol=1e-5)

    wider = OWN | {"train.branch_from": trained.run.path / "checkpoints" / "3"}
    with pytest.raises(syntaxjax.UserError, match="other shapes in tree_distance"):
        syntaxjax.train(config_for(dataset, wider | {"tree_distance.rank": 8}), tmp_path / "wider")


def test_changed_code_is_refused_and_a_changed_comment_is_not(dataset, tmp_path, capsys):
    source = EXAMPLE.read_text()
    file, run = write(tmp_path / "idea.py", source), tmp_path / "run"
    flags = [
        f"--config.{key}={value}" for key, value in (SMALL | OWN).items() if key != "components"
    ]
    flags += ["--config=mlm:tiny", f"--config.data.path={dataset}", f"--workdir={run}"]
    first = command(capsys, "train", *flags, f"--config.components={file}")
    moved = write(tmp_path / "moved.py", "# A remark.\n" + source.replace("[0, 1, 2]", "[7]"))
    assert command(capsys, "train", *flags, f"--components={moved}") == first

    write(file, source.replace("jnp.abs(predicted - true)", "jnp.square(predicted - true)"))
    with pytest.raises(syntaxjax.UserError, match="other code for tree_distance"):
        syntaxjax.train(config_for(dataset, OWN | {"components": file}), run)
    write(file, "raise SystemExit('The run executed its file.')")
    assert np.isfinite(syntaxjax.score_sentences(run, SENTENCES[:1])).all()
    assert str(file) in json.dumps(json.loads((run / "run.json").read_text())["components"])


def test_an_extra_loss_is_known_by_what_it_computes_with(dataset, tmp_path):
    def shrinking(weight):
        def size(params, batch, outputs, step):
            return {"size": syntaxjax.LossTerm(jnp.square(outputs.final).mean(), 1, weight)}

        return size

    for _ in range(2):
        syntaxjax.train(config_for(dataset), tmp_path, extra_loss=shrinking(0.01))
    with pytest.raises(syntaxjax.UserError, match="other code for extra_loss"):
        syntaxjax.train(config_for(dataset), tmp_path, extra_loss=shrinking(5.0))


@pytest.mark.parametrize(("divisor", "expected"), [(0.5, 2), (4, 0.25), (0, 0), (None, 1)])
def test_a_term_is_its_total_over_its_divisor(divisor, expected):
    assert weighted_sum({"term": syntaxjax.LossTerm(1.0, divisor)})[0] == expected


@pytest.mark.parametrize("name", ["mlm:tiny", "causal:tiny"])
def test_it_sees_the_states_attention_and_logits_of_the_model(dataset, name, monkeypatch):
    monkeypatch.setattr(packed, "MOST_LOGITS", 9000)  # so that the head runs in blocks
    trainer = trainer_of(dataset, {"components": Looks, "looks.weight": 3}, name)
    task = trainer.task
    # Large enough for uneven attention, and small enough for float32 to hold its scores.
    params = jax.tree.map(lambda x: 5 * x, trainer.initial_state({}).params)
    batch = task.pipeline.batch(0)

    @jax.jit
    def run():
        terms = task.loss_terms(params, batch, 0, None, trainer.loss_schedule(0))
        seen = task.losses.by_name["looks"].seen
        plain = task.loss_terms(params, batch, 0, None, {})["cross_entropy"].total
        heads = seen.attention[-1], seen.queries[1], seen.keys[1]
        return weighted_sum(terms)[1], plain, seen.hidden[-1], seen.logits, *heads

    metrics, plain, hidden, logits, attention, queries, keys = jax.device_get(run())
    assert metrics["loss"] - metrics["cross_entropy"] == pytest.approx(3 * 2, abs=1e-4)
    assert hidden.shape == (8, 32, 16)
    labels = batch["labels"]
    picked = np.take_along_axis(log_softmax(logits, -1), labels.clip(0)[..., None], -1)[..., 0]
    assert -picked[labels >= 0].sum() == pytest.approx(plain, rel=1e-5)
    visible = batch["segments"][:, :, None] == batch["segments"][:, None, :]
    visible &= np.tri(32, dtype=bool) | (name == "mlm:tiny")
    scores = np.where(visible, queries[:, :, 0] @ keys[:, :, 0].mT / 8**0.5, -np.inf)
    assert 1 < np.abs(scores[visible]).max() < 100
    np.testing.assert_allclose(attention[:, 0], softmax(scores, -1), atol=1e-4)


def assert_annotation_is_the_treebanks(dataset):
    """In every sentence of a batch. Returns the number of words that have no piece."""
    settings = {"components": Looks, "looks.weight": 1, "data.sequence_length": 64}
    task, opened = trainer_of(dataset, settings, "causal:tiny").task, Dataset(dataset)
    batch, context = task.pipeline.batch(0), task.losses.by_name["looks"].context
    words = Words(batch, ["tags", "heads", "relations", "depths", "distances"])
    tags, relations, heads, depths, distances = (
        np.asarray(getattr(words, name))
        for name in ("tags", "relations", "heads", "depths", "distances")
    )
    by_ids = {tuple(opened.tokenizer.encode([s.text])[0].ids): s for s in opened.train}
    without_piece = 0
    for row, segments in enumerate(batch["segments"]):
        assert (distances[row][segments[:, None] != segments] == -1).all()
        for segment in range(1, segments.max() + 1):
            text = np.flatnonzero(segments == segment)[1:]
            sentence = by_ids[tuple(batch["tokens"][row, text])]
            at = text[batch["word_ids"][row, text] == text]
            found = [(context.tags[tags[row, n]], context.relations[relations[row, n]]) for n in at]
            if len(at) < len(sentence.words):
                without_piece += len(sentence.words) - len(at)
                kept = [word for word in sentence.words if word.form != "s"]
                assert found == [(word.tag, word.relation) for word in kept]
                continue
            assert found == [(word.tag, word.relation) for word in sentence.words]
            parents = np.array([word.head - 1 for word in sentence.words])
            np.testing.assert_array_equal(heads[row, at], np.where(parents < 0, -1, at[parents]))
            expected = csgraph.shortest_path(parents[:, None] == np.arange(len(at)), directed=False)
            np.testing.assert_array_equal(distances[row][np.ix_(at, at)], expected)
            np.testing.assert_array_equal(depths[row, at], expected[parents.argmin()])
    assert (tags[~np.asarray(words.is_word)] == -1).all()
    return without_piece


def test_tags_and_trees_are_aligned_with_the_batch(dataset):
    assert assert_annotation_is_the_treebanks(dataset) == 0


def test_a_word_without_a_piece_does_not_shift_the_later_words_tags(dataset, tmp_path):
    line = "{}\t{}\t_\t{}\t_\t_\t{}\t{}\t_\t{}\n".format
    tree = line(1, "doggy", "NOUN", 3, "nsubj", "SpaceAfter=No") + line(
        2, "s", "PART", 1, "case", "_"
    )
    tree += line(3, "sleep", "VERB", 0, "root", "_") + line(4, "well", "ADV", 3, "advmod", "_")
    trees = write(tmp_path / "trees.conllu", f"{tree}\n" * 200)
    syntaxjax.prepare(trees, tmp_path / "data", vocab_size=320, workers=1)
    assert assert_annotation_is_the_treebanks(tmp_path / "data") > 0


def batch_shapes(trainer):
    return {name: (rows.shape, rows.dtype) for name, rows in trainer.batch(0).items()}


def test_a_run_pays_only_for_what_its_losses_ask_for(dataset):
    plain, off, on = (
        trainer_of(dataset, keys) for keys in ({}, OWN | {"tree_distance.weight": 0}, OWN)
    )
    assert step_flops(plain, 0) == step_flops(off, 0) < step_flops(on, 0)
    assert batch_shapes(plain) == batch_shapes(off)
    assert batch_shapes(trainer_of(dataset, BOTH_LOSSES)) == batch_shapes(plain)


def test_seeds_rates_and_weights_share_one_compiled_update(dataset):
    other = {"seed": 5, "optimizer.learning_rate": 0.3, "train.steps": 70, "smoothing.alpha": 0.6}
    other |= {"attention_penalty.weight": -2.0, "tree_distance.weight": 9.0}
    trainers = (trainer_of(dataset, OWN | BOTH_LOSSES | keys) for keys in ({}, other))
    first, second = (trainer.trace(0).lower().as_text() for trainer in trainers)
    assert first == second


@pytest.mark.slow
def test_it_reads_a_t5s_encoder(dataset, tmp_path):
    class Small(syntaxjax.WeightedLoss):
        name = "small"

        def reads(self):
            return syntaxjax.Reads(hidden=[1])

        def terms(self, params, seen):
            return syntaxjax.LossTerm(jnp.square(seen.hidden[1]).mean(), 1)

    keys = STEP | {"components": [Small], "small.weight": 0.1}
    syntaxjax.train(config_for(dataset, keys, "step:tiny"), tmp_path / "run")
    assert min(logged(tmp_path / "run", "small")) > 0
    with pytest.raises(syntaxjax.UserError, match="annotation"):
        syntaxjax.train(config_for(dataset, STEP | OWN, "step:tiny"), tmp_path / "trees")


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ('words=["distances"]', "words=[]", r"words\.distances without asking"),
        ('words=["distances"]', 'words=["distance"]', "Did you mean distances"),
        ("hidden=[self.layer]", "hidden=[9]", "reads hidden 9, and the model has 0 to 2"),
        ("hidden=[self.layer]", "hidden=[0]", r"hidden\[-1\], but its reads\(\) asks for \[0\]"),
        ("total=jnp.sum(errors * is_pair)", "total=errors", "single numbers"),
        ('params["projection"]\n', 'params["projector"]\n', r"idea\.py, line \d+: KeyError"),
        ("class TreeDistance(", "class TreeDistance((", r"idea\.py, line \d+: SyntaxError"),
        ("syntaxjax.field(32,", "syntaxjax.field(0,", r"tree_distance\.rank is 0.*above 0"),
    ],
)
def test_a_mistake_in_it_is_named_and_mending_it_needs_no_new_folder(
    dataset, tmp_path, before, after, message
):
    file = write(tmp_path / "idea.py", EXAMPLE.read_text().replace(before, after))
    keys = {"components": file, "tree_distance.weight": 1, "train.steps": 1, "eval.tokens": 1}
    with pytest.raises(syntaxjax.UserError, match=message):
        syntaxjax.train(config_for(dataset, keys), tmp_path / "run")
    if "KeyError" in message:
        write(file, EXAMPLE.read_text())
        assert syntaxjax.train(config_for(dataset, keys), tmp_path / "run").step == 1


def test_a_loss_that_is_named_without_a_weight_is_warned_of(caplog):
    config_of("mlm:tiny", {"tree_distance.weight": "0.5"}, [str(EXAMPLE)])
    assert not caplog.text
    config_of("mlm:tiny", {}, [str(EXAMPLE)])
    assert "The loss tree_distance is off" in caplog.text
