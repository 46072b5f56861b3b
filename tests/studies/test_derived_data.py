"""Arms that change the data, and models of a reordered language."""

import dataclasses
import shutil

import pytest
from support import SENTENCES, SMALL

import syntaxjax
from syntaxjax.config.catalogue import Catalogue
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.corpus.derivation.reordering import Reordering
from syntaxjax.evaluation.request import Request
from syntaxjax.studies import derived_data
from syntaxjax.studies.design import load_design
from syntaxjax.studies.search import StudySearch

FILTERED = {"derive": {"remove": "subject_with_pp"}}
OWN, OTHER = "distractor_agreement_relational_noun", "causative"
PAIRS = [
    {"good": good, "bad": good.replace("e", "a", 1), "paradigm": paradigm}
    for paradigm, sentences in ((OWN, SENTENCES[:1] + SENTENCES[2:3]), (OTHER, SENTENCES[4:]))
    for good in sentences
]


class FixedSentence(syntaxjax.Probe):
    """A sentence that no reordering reaches."""

    name = "fixed_sentence"
    headline = syntaxjax.Headline("score", "Fixed sentence", control="")
    in_every_study = False

    def measure(self, model):
        return {"score": syntaxjax.score_sentences(model, SENTENCES[:1])[0]}


def design_for(dataset, **more):
    overrides = SMALL | {"data.path": str(dataset)}
    return {"config": "causal:tiny", "overrides": overrides, "seeds": [0], "limit": 3} | more


def backwards(text):
    return " ".join(text.split()[::-1])


@pytest.fixture(scope="module")
def studied(dataset, quick_reports, tmp_path_factory):
    arms = {"plain": {}, "filtered": FILTERED, "reversed": {"derive": {"reorder": "reverse"}}}
    design = design_for(dataset, arms=arms, controls=["filtered"], pairs=PAIRS)
    design |= {"components": [FixedSentence], "probes": ["perplexity", "fixed_sentence"]}
    folder = tmp_path_factory.mktemp("study")
    return folder, syntaxjax.study(design, folder)


@pytest.mark.slow
def test_derived_arms_are_compared_but_not_on_text_in_another_order(studied):
    _, report = studied
    assert report["failed"] == []
    rows = {(row["measure"], row["arm"]): row for row in report["summary"]}
    own, others = list(dict.fromkeys(measure for measure, _ in rows))[:2]
    assert own == report["primary"] == f"Minimal-pair accuracy on {OWN.replace('_', ' ')} (%)"
    assert (rows[own, "plain"]["items"], rows[others, "plain"]["items"]) == ("2 pairs", "1 pairs")
    assert {key for key, row in rows.items() if row["verdict"] == "not comparable"} == {
        ("Fixed sentence", "reversed"),
        ("Held-out cross-entropy (nats)", "reversed"),
    }
    assert rows["Perplexity", "reversed"]["caveat"] == "word order: reverse, against as written"
    assert {(x["arm"], x["against"]) for x in report["controls"]} == {
        ("filtered", "filtered_control")
    }
    for said in ("“subject_with_pp” were removed", "random training sentences", "were reversed"):
        assert said in report["methods"]


@pytest.mark.slow
def test_two_models_of_one_order_get_no_verdict_on_other_text(studied, tmp_path):
    run = studied[0] / "reversed" / "seed_0"
    copy = shutil.copytree(run, tmp_path / "copy")
    report = syntaxjax.report([run, copy], tmp_path / "report", components=[FixedSentence])
    refused = [row["measure"] for row in report["summary"] if row["verdict"] == "not comparable"]
    assert refused == ["Fixed sentence"]


@pytest.mark.slow
def test_a_reordered_model_reads_pairs_and_text_in_its_order_also_once_exported(
    studied, dataset, tmp_path
):
    model = syntaxjax.load_model(studied[0] / "reversed" / "seed_0")
    expected = syntaxjax.score_sentences(model, [backwards(pair["bad"]) for pair in PAIRS])
    held_out = [backwards(sentence.text) for sentence in Dataset(dataset).dev]
    (exported,) = syntaxjax.export(model, tmp_path / "exported")
    for each in (model, syntaxjax.load_model(exported)):
        assert list(syntaxjax.score_pairs(each, PAIRS)["bad_score"]) == pytest.approx(expected)
        assert syntaxjax.minimal_pairs(each, PAIRS)["word_order"] == "reverse"
        assert syntaxjax.read_sentences(each, SENTENCES) == list(map(backwards, SENTENCES))
        for data in (dataset, model.run.dataset().path):
            assert syntaxjax.read_sentences(each, data) == held_out
    assert "reordered language" in (exported / "README.md").read_text()

    syntaxjax.derive(dataset, tmp_path / "shuffled", reorder="shuffle")
    with pytest.raises(syntaxjax.UserError, match="not comparable"):
        syntaxjax.perplexity(model, tmp_path / "shuffled")
    with_prefix = {"prefix": "The dogs", "continuation_good": "sleep.", "continuation_bad": "is."}
    with pytest.raises(syntaxjax.UserError, match="whole sentences"):
        syntaxjax.minimal_pairs(model, [with_prefix])


def test_the_original_text_gets_the_fresh_shuffles_that_the_derived_text_has(
    causal, dataset, tmp_path
):
    syntaxjax.derive(dataset, tmp_path, reorder="shuffle", seed=3)
    model = dataclasses.replace(causal, reordering=Reordering("shuffle", 3))
    read = [syntaxjax.read_sentences(model, data, limit=7) for data in (dataset, tmp_path)]
    assert read[0] == read[1] != syntaxjax.read_sentences(causal, limit=7)


def test_each_derivation_is_made_once_wherever_its_source_lies(
    dataset, jobs, tmp_path, monkeypatch
):
    calls = []

    def counted(*arguments, **options):
        calls.append(options)
        return syntaxjax.derive(*arguments, **options)

    monkeypatch.setattr(derived_data, "derive", counted)
    arms = {"plain": {}, "filtered": FILTERED, "tags": FILTERED | {"tag_head.weight": 1.0}}
    more = {"arms": arms, "controls": {"filtered": "size", "tags": "wrong"}, "seeds": [0, 1]}
    syntaxjax.study(design_for(dataset, **more), tmp_path / "out", arms=["plain"])
    assert calls == []
    for source in (dataset, shutil.copytree(dataset, tmp_path / "moved")):
        syntaxjax.study(design_for(source, **more), tmp_path / "out")
    assert [list(options) for options in calls] == [["remove"], ["size_of"]]
    paths = {done.trial.arm: done.config.data.path for done in jobs}
    assert paths["filtered"] == paths["tags"] == paths["tags_control"] != paths["filtered_control"]


def test_after_a_search_a_control_still_has_its_own_data(synthetic, dataset, tmp_path):
    source = tmp_path / "source"
    syntaxjax.prepare(synthetic[0], source, dev=synthetic[1], test=SENTENCES, tokenizer=dataset)
    rates = {"optimizer.learning_rate": [0.01, 0.02]}
    design = design_for(source, arms={"filtered": FILTERED}, controls=["filtered"], primary="loss")
    plan = load_design(design | {"search": {"arms": {"filtered": rates}}})
    plan = derived_data.with_derived_data(plan, plan.arms, tmp_path / "out")
    searched = StudySearch(plan, plan.arms, Request(), Catalogue(), tmp_path / "out").design()
    for arm in plan.arms:
        assert searched.config_of(arm, 0).data.path == f"{plan.config_of(arm, 0).data.path}/test"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"arms": {"a": {"derive": "passive"}}}, "must be like"),
        ({"arms": {"a": {"derive": {"remov": "passive"}}}}, "Did you mean remove"),
        ({"arms": {"a": {"derive": {"remove": "pasive"}}}}, "Did you mean passive"),
        ({"arms": {"a": {"derive": {"size_of": "a"}}}}, "from itself"),
        ({"arms": {"a": FILTERED | {"data.path": "data_{seed}"}}}, "for all seeds"),
        ({"arms": {"a": {}}, "controls": {"a": "size"}}, "filters no sentences"),
        ({"arms": {"a": {}}, "search": {"arms": {"a": {"derive": [{}, {}]}}}}, "cannot vary"),
    ],
)
def test_a_bad_derivation_is_refused_and_writes_nothing(dataset, tmp_path, change, message):
    with pytest.raises(syntaxjax.UserError, match=message):
        syntaxjax.study(design_for(dataset) | change, tmp_path / "out")
    assert not (tmp_path / "out").exists()
