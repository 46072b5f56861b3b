import shutil

import jax
import numpy as np
import pytest
from support import SENTENCES, STEP, command, config_for, logged

import syntaxjax
from syntaxjax.models.encoder_decoder import bind_t5
from syntaxjax.runs.loading import initial_model

PAPER = STEP | {
    "optimizer.kind": "adafactor",
    "optimizer.decay": "constant",
    "step.freeze_embeddings": True,
    "step.alternate": "denoise",
    "step.alternate_batch_size": 4,
    "model.tie_embeddings": False,
}


def train(dataset, folder, settings, name="step:tiny"):
    return syntaxjax.train(config_for(dataset, settings, name), folder)


@pytest.mark.slow
def test_the_papers_recipe_freezes_resumes_and_ignores_the_device_count(dataset, tmp_path):
    settings = PAPER | {"checkpoint.keep_state": (2,)}
    model = train(dataset, tmp_path / "a", settings)
    moved = jax.tree.map(lambda a, b: (a != b).any(), model.params, initial_model(model).params)
    still = [jax.tree_util.keystr(p) for p, flag in jax.tree.leaves_with_path(moved) if not flag]
    assert still == ["['body']['tokens']['embedding']", "['output']['embedding']"]

    shutil.copytree(tmp_path / "a", tmp_path / "b")
    for series in ("checkpoints", "resume"):
        shutil.rmtree(tmp_path / "b" / series / "4")
    train(dataset, tmp_path / "b", settings)
    train(dataset, tmp_path / "c", settings | {"train.devices": 4})
    for key in ("loss", "alternate_loss"):
        assert len(logged(tmp_path / "a", key)) == 4
        assert logged(tmp_path / "b", key) == logged(tmp_path / "a", key)
        np.testing.assert_allclose(logged(tmp_path / "c", key), logged(tmp_path / "a", key), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("step:tiny_simple", {}),
        ("step:tiny_dep_parse", {}),
        ("step:tiny_t5", {}),
        ("step:tiny", {"step.alternate": "parse", "model.dropout": 0.1, "model.remat": True}),
    ],
)
def test_each_baseline_learns(dataset, tmp_path, name, settings):
    train(dataset, tmp_path, STEP | {"train.steps": 30} | settings, name)
    first, last = logged(tmp_path, "dev_cross_entropy")
    assert last < first - 0.3


def test_an_export_keeps_its_rules(step, tmp_path, capsys):
    syntaxjax.export(step, tmp_path / "model")
    exported = syntaxjax.load_model(tmp_path / "model")
    jax.tree.map(np.testing.assert_array_equal, exported.params, step.params)
    texts, options = ["The dogs sleep .", "", "Birds fly ."], {"rules": "det=rev", "max_tokens": 9}
    outputs = syntaxjax.generate(step, texts, **options)
    flags = "--rules", "det=rev", "--max_tokens", 9, "--text", *texts
    assert command(capsys, "generate", "--model", tmp_path / "model", *flags)["outputs"] == outputs
    assert outputs[0]
    assert not outputs[1]


def test_mistakes_in_generation_are_named(step, masked):
    for model, texts, options, message in [
        (masked, ["a"], {}, "cannot continue a text"),
        (step, "a", {}, "list of strings"),
        (step, ["a"], {"rules": "nsubjj=rev"}, "Did you mean nsubj"),
        (step, ["a", "a " * 200], {}, "Input 2 has"),
        (step, ["a"], {"beams": 0}, "beams"),
    ]:
        with pytest.raises(syntaxjax.UserError, match=message):
            syntaxjax.generate(model, texts, **options)


def test_a_sentence_scores_as_the_sum_of_its_denoised_tokens(step):
    from syntaxjax.step.packing import BatchLayout, Example

    (encoding,), sentinel = step.tokenizer.encode(SENTENCES[:1]), step.tokenizer.sentinels[0]
    ids, network = encoding.ids, bind_t5(step.t5, step.params)
    examples = [
        Example([*ids[:at], sentinel, *ids[at + 1 :], step.t5.end_id], [sentinel, ids[at]])
        for at in range(len(ids))
    ]
    rows = BatchLayout(1, len(ids), len(ids) + 1, 2).pack(examples, step.t5.padding_id)
    logits = jax.jit(lambda: network.logits(network.decode(network.encode(rows).final, rows)))()
    expected = jax.nn.log_softmax(logits[:, 1])[np.arange(len(ids)), rows["labels"][:, 1]].sum()
    assert syntaxjax.score_sentences(step, SENTENCES[:1]) == pytest.approx(
        [float(expected)], abs=1e-3
    )
