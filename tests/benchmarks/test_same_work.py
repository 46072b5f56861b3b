"""A comparison of speed means something only if both sides compute the same."""

import jax
import pytest
from support import BOTH_LOSSES, STEP, config_for, logged

import syntaxjax
from benchmarks.timing import Contender, race, ratio
from benchmarks.training import DISTILBERT, MODERNBERT
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.hardware.compilation import planned

DENOISING = STEP | {"step.objective": "denoise"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "settings"),
    [
        ("mlm:tiny", "masked", {}),
        ("mlm:tiny", "masked", {"model.family": "bert", "model.pre_norm": False}),
        ("mlm:tiny", "masked", BOTH_LOSSES),
        ("causal:tiny", "causal", {}),
        ("llama:tiny", "causal", {}),
        ("causal:tiny", "causal", {"model.family": "gpt_neox", "model.width": 32}),
        ("mlm:tiny", "masked", MODERNBERT),
        ("mlm:tiny", "masked", DISTILBERT),
        ("hybrid:tiny", "hybrid", {}),
        ("step:tiny", "t5", DENOISING),
    ],
    ids=str,
)
def test_the_peer_computes_our_loss_and_gradient(dataset, tmp_path, name, kind, settings):
    import torch

    from benchmarks import torch_training as peer

    config = config_for(dataset, settings | {"train.steps": 1}, name)
    run = syntaxjax.train(config, tmp_path / "run").run.path
    folder = syntaxjax.export(run / "checkpoints" / "0", tmp_path / "model")[0]
    loss, papers = getattr(peer, f"{kind}_loss"), settings is BOTH_LOSSES
    if papers:
        loss = peer.papers_loss(peer.dense_targets(Dataset(dataset).pos_counts, 0.2, 0.025), 0.1)
    with planned(config, jax.devices()[:1]) as setup:
        batch = peer.tensors(setup.trainer.task.pipeline.batch(0), "cpu")
    model = peer.load(kind, folder, "cpu", attention_maps=papers)
    value = loss(model, batch)
    value.backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    assert value.item() == pytest.approx(logged(run)[0], rel=1e-5)
    assert norm.item() == pytest.approx(logged(run, "gradient_norm")[0], rel=1e-4)


@pytest.mark.slow
def test_the_peer_gives_our_scores(model, tmp_path):
    from benchmarks.torch_inference import minicons_scorer

    sentences = ["The dogs sleep.", "Which dog did the cats see?"]
    folder = str(syntaxjax.export(model, tmp_path / "model")[0])
    theirs = minicons_scorer(folder, "cpu", model.objective.causal)(sentences, 2)
    assert theirs == pytest.approx(syntaxjax.score_sentences(model, sentences), abs=1e-3)


def test_a_race_leaves_out_the_first_round_and_pairs_the_rest():
    rates = {"a": iter([1, 20, 30, 90]), "b": iter([1000, 10, 30, 30])}
    results = race({name: Contender(each.__next__) for name, each in rates.items()}, rounds=3)
    assert (results["a"]["median"], results["b"]["most"]) == (30, 30)
    assert ratio(results, "a", "b") == {"median": 2, "least": 1, "most": 3}
