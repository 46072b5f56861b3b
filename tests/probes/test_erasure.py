"""The probe `erasure`, against the formula of LEACE and on a model whose circuit is known."""

import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from probes import planted

import syntaxjax
from syntaxjax.probes.causal.erasure import Moments, leace

TEXT, PAIRS, OTHER_TEXT = planted.text(48), planted.pairs(48), planted.text(190, "train")


def by_the_formula(x, z, unlabelled=()):
    """[D, D] M, of which (x - mean) @ M is removed: the generalised least-squares fit of x by the
    columns of Cov(x, z). This form needs neither whitening nor singular vectors."""
    centred = np.concatenate([x, np.reshape(unlabelled, (-1, x.shape[1]))]) - x.mean(axis=0)
    precision = np.linalg.pinv(centred.T @ centred, rcond=1e-11, hermitian=True)
    cross = (x - x.mean(axis=0)).T @ z
    return precision @ cross @ np.linalg.pinv(cross.T @ precision @ cross, rcond=1e-9) @ cross.T


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(0, 999), st.integers(2, 5), st.integers(6, 12), st.booleans())
def test_the_eraser_is_that_of_the_formula_and_leaves_no_covariance(seed, classes, rank, has_start):
    random = np.random.default_rng(seed)
    z = np.eye(classes)[np.arange(200) % classes]
    causes = random.normal(size=(210, rank))
    causes[:200] += z @ random.normal(size=(classes, rank))
    causes[200:] *= 50  # as a start token's state is
    x, unlabelled = np.split(causes @ random.normal(size=(rank, 12)) + 3, [200])
    unlabelled = unlabelled[: 10 * has_start]
    moments = Moments()
    moments.add(x[:70], z[:70])
    moments.add(
        np.r_[x[70:], unlabelled], np.r_[z[70:], np.full((len(unlabelled), classes), np.nan)]
    )
    eraser = leace(moments)
    removed = (x - eraser.mean) @ eraser.read @ eraser.write
    assert eraser.rank == classes - 1
    expected = (x - x.mean(axis=0)) @ by_the_formula(x, z, unlabelled)
    np.testing.assert_allclose(removed, expected, atol=1e-5)
    np.testing.assert_allclose((x - removed).T @ (z - z.mean(axis=0)), 0, atol=1e-5)


def erased(tmp_path, tag_by_number=False, **options):
    trees = planted.write_trees(tmp_path / "trees.conllu", 190, "train", tag_by_number)
    if tag_by_number:  # each part then has every sentence in both numbers, and no chance correlates
        blocks = trees.read_text().split("\n\n")[:48]
        trees.write_text("".join(f"{block}\n\n" * 5 for block in blocks))
    model = planted.planted_model()
    return syntaxjax.concept_erasure(model, TEXT, pairs=PAIRS, treebank=trees, **options)


def test_erasing_number_ends_agreement_and_nothing_else(tmp_path):
    result = erased(tmp_path, tag_by_number=True, layer=2, figure=tmp_path / "figure.pdf")
    agreement, order = result["phenomena"]["agreement"], result["phenomena"]["word_order"]
    assert result["rank"] == 1
    # The margin is a mean over two paradigms, and all of agreement's is gone.
    assert result["effects"]["margin"]["change"] == pytest.approx(-planted.MARGIN / 2, rel=0.02)
    assert agreement["excess_interval"][1] < 0
    assert (agreement["random_range"], order["change"]) == ([0, 0], 0)
    check = {name: row["probe_r2"] for name, row in result["check"].items()}
    assert check["erased"] < 0.02 < 0.2 < min(check["intact"], check["random"])
    assert (tmp_path / "figure.pdf").read_bytes().startswith(b"%PDF")


def test_erasing_parts_of_speech_harms_word_order_and_spares_agreement(tmp_path):
    result = erased(tmp_path, layer=3)
    assert result["rank"] == 5  # of six tags
    assert result["phenomena"]["agreement"]["change"] == 0
    assert result["effects"]["loss"]["interval"][0] > result["effects"]["loss"]["random_range"][1]
    assert (
        result["check"]["erased"]["probe_r2"] < 0.02 < 0.9 < result["check"]["intact"]["probe_r2"]
    )


@pytest.mark.parametrize("concept", ["depth", "frequency"])
def test_the_loss_is_that_of_a_model_erased_by_the_formula(concept, tmp_path):
    model, words = planted.planted_model(), " ".join(OTHER_TEXT).split()
    result = erased(tmp_path, concept=concept, layer=2, draws=1, counts=OTHER_TEXT)
    fitted = [sentence for number, sentence in enumerate(OTHER_TEXT) if number % 5 < 3]
    states = [x["hidden_states"][2].astype(float) for x in syntaxjax.activations(model, fitted)]
    x, starts = np.concatenate([x[1:] for x in states]), np.array([x[0] for x in states])
    z = np.log1p([words.count(word) for sentence in fitted for word in sentence.split()])
    if concept == "depth":
        z = np.concatenate([[2, 1, 3, 3, *[3] * ("old" in text), 2, 0, 1] for text in fitted])
    mean, removed = x.mean(axis=0), by_the_formula(x, z[:, None], starts)
    expected = syntaxjax.intervene(model, "residual", lambda v: v - (v - mean) @ removed, layers=2)
    loss = result["effects"]["loss"]
    nats = syntaxjax.perplexity(expected, TEXT)["nats_per_token"]
    assert loss["change"] == pytest.approx(nats - loss["intact"], rel=1e-3)
    assert result["fitted_vectors"] == len(x)


def test_output_frequency_is_erased_as_if_from_the_rows_of_the_table(causal, synthetic):
    options = {"limit": 8, "pairs": synthetic[2], "draws": 1}
    result = syntaxjax.concept_erasure(causal, concept="output_frequency", **options)
    table = np.array(causal.params["body"]["tokens"]["embedding"], float)
    ids = np.setdiff1d(np.arange(causal.tokenizer.size), causal.tokenizer.special_ids)
    ids = ids[np.arange(len(ids)) % 5 < 3]
    removed = by_the_formula(table[ids], np.log1p(causal.run.token_counts[ids])[:, None])
    rows = jax.numpy.asarray(table - (table - table[ids].mean(axis=0)) @ removed, np.float32)
    untied = dataclasses.replace(
        causal,
        architecture=causal.architecture.replace(tie_embeddings=False),
        params={**causal.params, "output": {"embedding": rows}},
    )
    expected = {
        "loss": syntaxjax.perplexity(untied, limit=8)["nats_per_token"],
        "bias": syntaxjax.frequency_bias(untied, synthetic[2], limit=8, control=False)["bias"],
    }
    for name, value in expected.items():
        effect = result["effects"][name]
        assert effect["intact"] + effect["change"] == pytest.approx(value, abs=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": 4}, "no layer 4 in the residual of planted: its layers are numbered 0 to 3"),
        ({"concept": "tag"}, "Did you mean tags"),
        ({"concept": "frequency"}, "--counts"),
        ({"concept": "output_frequency", "counts": TEXT, "layer": 1}, "Drop --layer"),
        ({}, "fitted on other sentences than it scores.*--treebank"),
        ({"treebank": OTHER_TEXT}, "has no tags"),
        ({"treebank": OTHER_TEXT, "concept": "depth"}, "have no arcs.*--treebank"),
        ({"treebank": TEXT[:9], "concept": "frequency", "counts": TEXT}, "--data"),
        ({"treebank": OTHER_TEXT[:9], "concept": "frequency", "counts": TEXT}, "too few"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(syntaxjax.UserError, match=message):
        syntaxjax.concept_erasure(planted.planted_model(), TEXT, **options)
