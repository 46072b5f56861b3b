"""Our models beside PyTorch's."""

import dataclasses

import jax
import numpy as np
import pytest
from support import AWKWARD_TEXT, SENTENCES, config_for

import syntaxjax
from syntaxjax.losses.smoothing import cross_entropy
from syntaxjax.probes.batches import bound, stack

pytestmark = pytest.mark.slow

VARIANTS = [
    ("mlm:tiny", {"model.family": family, "model.pre_norm": pre, "model.tie_embeddings": tied})
    for family in ("bert", "roberta")
    for pre in (False, True)
    for tied in (False, True)
] + [("causal:tiny", {"model.tie_embeddings": tied}) for tied in (False, True)]


def in_pytorch(name, causal):
    import transformers

    kind = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForMaskedLM
    network, report = kind.from_pretrained(name, output_loading_info=True)
    assert not report["missing_keys"]
    return network.eval(), transformers.AutoTokenizer.from_pretrained(name)


def assert_same_ids_and_logits(model, network, tokenizer, texts, tolerance):
    import torch

    for text, ours in zip(texts, syntaxjax.activations(model, texts, logits=True), strict=True):
        encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        (encoding,) = model.tokenizer.encode([text])
        assert (encoded["input_ids"], encoded["offset_mapping"]) == (encoding.ids, encoding.offsets)
        assert tokenizer(text)["input_ids"] in (
            ours["ids"],
            ours["ids"][model.architecture.causal :],
        )
        with torch.no_grad():
            theirs = network(torch.tensor([ours["ids"]])).logits[0].numpy()
        np.testing.assert_allclose(ours["logits"], theirs, atol=tolerance, rtol=0)


@pytest.mark.parametrize(("name", "settings"), VARIANTS, ids=str)
def test_each_variant_exports_with_the_same_ids_logits_and_gradients(
    dataset, tmp_path, name, settings
):
    import torch

    model = syntaxjax.train(
        config_for(dataset, settings | {"train.steps": 1}, name), tmp_path / "r"
    )
    generator = np.random.default_rng(0)
    params = jax.tree.map(lambda x: x + generator.normal(0, 0.2, x.shape).astype("f"), model.params)
    model = dataclasses.replace(model, params=params)
    (folder,) = syntaxjax.export(model, tmp_path / "model")
    network, tokenizer = in_pytorch(folder, model.architecture.causal)
    assert_same_ids_and_logits(model, network, tokenizer, SENTENCES[:1] + AWKWARD_TEXT, 1e-4)

    ids = tokenizer(SENTENCES[0])["input_ids"]
    labels, rows = np.roll(ids, 1), stack([{"tokens": ids}], 1, len(ids))

    def loss(params):
        ours = bound(model.architecture, params)
        return cross_entropy(ours.logits(ours.body(rows).final[0]), labels).mean()

    logits = network(torch.tensor([ids])).logits[0]
    torch.nn.functional.cross_entropy(logits, torch.tensor(labels)).backward()
    # Exporting the gradient as if it were weights gives it PyTorch's names and shapes.
    gradient = dataclasses.replace(model, params=jax.jit(jax.grad(loss))(params))
    renamed, _ = in_pytorch(
        syntaxjax.export(gradient, tmp_path / "g")[0], model.architecture.causal
    )
    for (key, theirs), ours in zip(network.named_parameters(), renamed.parameters(), strict=True):
        if theirs.grad is None:  # an untied head keeps a second, unused copy of its bias
            assert key in ("cls.predictions.bias", "lm_head.bias")
            continue
        np.testing.assert_allclose(ours.detach(), theirs.grad, atol=2e-5, rtol=1e-4, err_msg=key)


@pytest.mark.parametrize("name", ["bert-base-uncased", "roberta-base", "gpt2"])
def test_published_models_have_the_same_logits_and_scores(name):
    import torch

    model = syntaxjax.load_model(name)
    network, tokenizer = in_pytorch(name, model.architecture.causal)
    network.double()  # gpt2's logits reach -150, where PyTorch's own rounding is 4e-4
    assert_same_ids_and_logits(model, network, tokenizer, SENTENCES[:1] + AWKWARD_TEXT, 1e-3)

    def log_probability(ids, at, label):
        with torch.no_grad():
            return network(torch.tensor([ids])).logits[0, at].log_softmax(-1)[label].item()

    text = "The souvenirs were unaffordable."
    encoded = tokenizer(text)
    ids, words = encoded["input_ids"], encoded.word_ids()
    if model.architecture.causal:
        start = [tokenizer.bos_token_id]
        expected = {
            "causal": [log_probability(start + ids, at, id_) for at, id_ in enumerate(ids)],
            "causal_no_bos": [log_probability(ids, at, id_) for at, id_ in enumerate(ids[1:])],
        }
    else:

        def masked(at, whole_word):
            hidden = [
                i == at or (whole_word and i > at and w == words[at]) for i, w in enumerate(words)
            ]
            return np.where(hidden, tokenizer.mask_token_id, ids).tolist()

        expected = {
            scoring: [log_probability(masked(i, whole), i, ids[i]) for i in range(1, len(ids) - 1)]
            for scoring, whole in (("original", False), ("within_word_l2r", True))
        }
    for scoring, values in expected.items():
        (score,) = syntaxjax.score_sentences(model, [text], scoring=scoring)
        assert score == pytest.approx(sum(values), abs=2e-3)
