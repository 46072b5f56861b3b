"""The probe `ablation`, on a model whose circuit is known, and on runs."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from probes import planted
from support import SMALL, command, write

import syntaxjax
from syntaxjax.corpus.derivation.reordering import Reordering
from syntaxjax.eval_data.minimal_pairs.reader import PairFiles
from syntaxjax.inference.ablation import sentences_for_mean
from syntaxjax.inference.text import Text
from syntaxjax.probes.causal.ablation import random_heads
from syntaxjax.probes.records import read_results

PLANTED = "{}.{}".format(*planted.HEAD)
TEXT, PAIRS = planted.text(48), planted.pairs(48)


@pytest.fixture(scope="module")
def trees(tmp_path_factory):
    return planted.write_trees(tmp_path_factory.mktemp("trees") / "train.conllu", 96, "train")


@pytest.mark.parametrize("ablate_with", ["mean", "zero"])
def test_it_finds_the_planted_head_and_nothing_else(trees, ablate_with):
    result = syntaxjax.head_ablation(
        planted.planted_model(), TEXT, pairs=PAIRS, treebank=trees, ablate_with=ablate_with
    )
    assert result["heads"] == PLANTED
    assert sorted(result["random_heads"]) == ["1.0", "1.1", "1.3"]
    agreement, order = result["phenomena"]["agreement"], result["phenomena"]["word_order"]
    assert (agreement["intact"], agreement["random_range"]) == (1, [0, 0])
    assert agreement["excess_interval"][1] < -0.3
    assert (order["intact"], order["change"], order["random_range"]) == (1, 0, [0, 0])
    # The right verb goes from nearly all of its two forms' probability to half of it.
    lost = np.log(2) - np.log1p(np.exp(-planted.MARGIN))
    loss = result["effects"]["loss"]
    assert loss["change"] == pytest.approx(lost * len(TEXT) / result["scored_tokens"], rel=0.05)
    assert loss["random_range"][1] < loss["interval"][0]


def test_its_figures_are_those_of_probes_on_ablated_models():
    model = planted.planted_model()
    result = syntaxjax.head_ablation(model, TEXT, heads="0.1,2.0", pairs=PAIRS, draws=2)

    def losses(heads):
        """Of each sentence."""
        ablated = syntaxjax.ablate(model, heads, data=TEXT) if heads else model
        return -np.array(syntaxjax.score_sentences(ablated, TEXT))

    lengths = np.array([len(sentence.split()) for sentence in TEXT])
    chosen = losses("0.1,2.0")
    excess = chosen - np.mean([losses(heads) for heads in result["random_heads"]], axis=0)
    change = (chosen - losses(None)).sum() / lengths.sum()
    assert result["effects"]["loss"]["change"] == pytest.approx(change, abs=1e-6)
    assert result["loss_excess"] == pytest.approx(excess.sum() / lengths.sum(), abs=1e-6)
    groups = np.arange(len(TEXT)) % 41
    left_out = np.array([excess[groups != n].sum() / lengths[groups != n].sum() for n in range(41)])
    error = np.sqrt(40 / 41 * np.sum((left_out - left_out.mean()) ** 2))
    assert np.diff(result["interval"])[0] == pytest.approx(2 * 1.96 * error, rel=0.01)
    assert result["phenomena"]["agreement"]["change"] == 0


def test_a_further_probe_is_measured_under_each_ablation_and_drawn(tmp_path):
    class VerbMargin(syntaxjax.Probe):
        name = "verb_margin"
        needs = ("files",)
        headline = syntaxjax.Headline("margin")

        def measure(self, model, data):
            return {"margin": syntaxjax.minimal_pairs(model, data)["margin"]}

    rows = [f"{x['good']},{x['bad']}" for x in PAIRS if x["paradigm"] == "agreement"]
    files = write(tmp_path / "pairs.csv", "\n".join(["good,bad", *rows]))
    options = {"probe": VerbMargin.name, "files": files, "figure": tmp_path / "figure.png"}
    result = syntaxjax.head_ablation(planted.planted_model(), TEXT, heads=PLANTED, **options)
    effect = result["effects"]["probe"]
    expected = [planted.MARGIN, -planted.MARGIN, 0]
    assert [effect[key] for key in ("intact", "change", "random_change")] == pytest.approx(
        expected, abs=0.01
    )
    assert effect["interval"] is None
    assert options["figure"].read_bytes().startswith(b"\x89PNG")


def test_a_reordered_model_is_ablated_in_its_order_or_the_result_is_marked():
    model = dataclasses.replace(planted.planted_model(), reordering=Reordering("reverse"))
    _, sentences = sentences_for_mean(model, PairFiles(PAIRS[:1], None))
    assert [x.split()[::-1] for x in sentences] == [PAIRS[0][x].split() for x in ("good", "bad")]

    class AsWritten(syntaxjax.Probe):
        name = "as_written"
        headline = syntaxjax.Headline("score")

        def measure(self, model):
            return {"score": syntaxjax.score_sentences(model, TEXT[:1])[0]}

    options = {"heads": PLANTED, "pairs": PAIRS, "draws": 1}
    marks = [
        syntaxjax.head_ablation(model, TEXT, probe=probe, **options).get("not_comparable")
        for probe in ("pairs", AsWritten.name)
    ]
    assert marks == [None, "the probe as_written does not follow the model's word order"]


def test_a_scored_sentence_is_not_fitted_on_in_another_shuffle(causal):
    model = dataclasses.replace(causal, reordering=Reordering("shuffle"))
    as_written = syntaxjax.read_sentences(causal, limit=5)
    with pytest.raises(syntaxjax.UserError, match="also in --data"):
        list(Text(model, None, 5).separate(as_written, None, "--treebank").sentences())


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.sets(st.tuples(st.integers(0, 2), st.integers(0, 3)), min_size=1, max_size=6))
def test_random_heads_are_others_of_the_same_layers_where_those_have_enough(chosen):
    sets = random_heads(sorted(chosen), 3, 4, 5, np.random.default_rng(0))
    wanted = np.bincount([layer for layer, _ in chosen], minlength=3)
    assert len(set(map(tuple, sets))) == len(sets) > 0
    for drawn in sets:
        assert len(set(drawn) - chosen) == len(chosen)
        by_layer = np.bincount([layer for layer, _ in drawn], minlength=3)
        assert (by_layer >= np.minimum(wanted, 4 - wanted)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heads": "3.0"}, "no layer 3 in the heads of planted: its layers are numbered 0 to 2"),
        ({"heads": "1.4"}, "no head 4 in layer 1 of planted"),
        ({"heads": "best"}, "Write syntactic, trained, or heads"),
        ({"heads": "trained"}, "planted has no loss that reads attention"),
        ({"heads": "0.0,0.1,0.2,0.3,1.0,1.1,1.2"}, "7 of the model's 12 heads"),
        ({"heads": "1.2", "count": 2}, "--count"),
        ({"heads": "1.2", "probe": "pairs"}, "needs data. Name it with --pairs"),
        ({}, "fitted on other sentences than it scores.*--treebank"),
        ({"treebank": planted.text(8, "train")}, "have no arcs. Name trees with --treebank"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(syntaxjax.UserError, match=message):
        syntaxjax.head_ablation(planted.planted_model(), TEXT, **options)


def test_heads_are_not_chosen_on_the_scored_sentences(tmp_path):
    scored = planted.write_trees(tmp_path / "copy.conllu", len(TEXT))
    with pytest.raises(syntaxjax.UserError, match="also in --data"):
        syntaxjax.head_ablation(planted.planted_model(), TEXT, treebank=scored)


@pytest.mark.slow
def test_both_probes_run_in_a_study_in_track_and_in_eval(dataset, synthetic, tmp_path, capsys):
    class LastHead(syntaxjax.WeightedLoss):
        name = "last_head"

        def reads(self):
            return syntaxjax.Reads(attention=[-1], heads=[-1])

        def terms(self, params, seen):
            return syntaxjax.LossTerm(seen.attention[-1][..., 0].mean(), None)

    arguments = {"ablation": {"heads": "trained"}, "erasure": {"treebank_limit": 60, "draws": 1}}
    keys = {"data.path": str(dataset), "last_head.weight": 0.1, "train.steps": 2}
    design = {
        "config": "causal:tiny",
        "components": [LastHead],
        "overrides": SMALL | keys | {"probe_arguments": arguments},
        "arms": {"only": {}},
        "primary": "loss",
        "measures": ["ablation.accuracy_excess", "erasure"],
    }
    report = syntaxjax.study(design, tmp_path, seeds=[0], pairs=synthetic[2], limit=1)
    run = tmp_path / "only" / "seed_0"
    stored = {record.probe: record.values for record in read_results(run / "probes")}
    assert (stored["ablation"]["heads"], stored["ablation"]["random_heads"]) == ("1.1", ["1.0"])
    means = {row["measure"]: row["mean"] for row in report["summary"]}
    in_points = means["Ablation: excess change in minimal-pair accuracy (points)"]
    assert in_points == pytest.approx(100 * stored["ablation"]["accuracy_excess"])
    for name in ("ablation_loss", "ablation_pairs", "erasure_loss", "erasure_pairs"):
        assert (tmp_path / "report" / "figures" / f"{name}.png").exists()

    flags = "--heads", "trained", "--pairs", synthetic[2], "--limit", 10, "--pairs_limit", 1
    printed = command(capsys, "eval", "ablation", "--model", run, *flags)
    assert printed["effects"] == stored["ablation"]["effects"]

    # What is stored is known by the pairs and the trees too.
    trees = write(
        tmp_path / "trees.conllu", "\n\n".join(synthetic[0].read_text().split("\n\n")[:9])
    )
    for pairs in (PAIRS[:2], PAIRS[:1]):
        lines = syntaxjax.track(run, "ablation", pairs=pairs, treebank=trees, limit=10)
        assert lines[-1]["read"]["pairs"] == len(pairs)
        assert lines[-1]["inputs"]["data"].keys() == {"text", "pairs", "treebank"}
