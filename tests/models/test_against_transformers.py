"""Our models beside PyTorch's."""

import dataclasses
import json

import jax
import numpy as np
import pytest
from support import AWKWARD_TEXT, NEWER_FAMILIES, SENTENCES, config_for

import syntaxjax
from syntaxjax.hardware.compilation import planned
from syntaxjax.inference.batches import stack
from syntaxjax.losses.cross_entropy import cross_entropy
from syntaxjax.models.networks import bind, dotted, param_shapes

pytestmark = pytest.mark.slow

VARIANTS = [
    ("mlm:tiny", {"model.family": family, "model.pre_norm": pre, "model.tie_embeddings": tied})
    for family in ("bert", "roberta")
    for pre in (False, True)
    for tied in (False, True)
] + [("causal:tiny", {"model.tie_embeddings": tied}) for tied in (False, True)]
VARIANTS += [
    (name, keys | {"model.tie_embeddings": n % 2})
    for n, (name, keys) in enumerate(NEWER_FAMILIES.values())
]
VARIANTS += [
    (NEWER_FAMILIES[family][0], NEWER_FAMILIES[family][1] | {"model.tie_embeddings": tied})
    for family, tied in (("modernbert", True), ("distilbert", False))
]


def with_random_weights(config):
    """They are large, so that every mistake shows. NumPy draws them, so nothing is compiled."""
    generator = np.random.default_rng(0)

    def draw(path, weight):
        mean = 1 if dotted(path).endswith(".scale") else 0
        return generator.normal(mean, 0.2, weight.shape).astype("f")

    with planned(config, jax.devices()[:1]) as setup:
        return syntaxjax.Model(
            name="random",
            architecture=setup.architecture.for_inference(),
            family=setup.components.family,
            objective=setup.components.objective,
            params=jax.tree.map_with_path(draw, param_shapes(setup.architecture)),
            tokenizer=setup.tokenizer,
            trained_length=config.data.sequence_length,
        )


def in_pytorch(name, causal):
    import transformers

    kind = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForMaskedLM
    network, report = kind.from_pretrained(name, output_loading_info=True, dtype="float32")
    assert not report["missing_keys"]
    tokenizers = transformers.AutoTokenizer
    if network.config.model_type == "qwen2":
        assert "PreTrainedTokenizerFast" in (name / "README.md").read_text()
        tokenizers = transformers.PreTrainedTokenizerFast
    return network.eval(), tokenizers.from_pretrained(name)


def assert_same_ids_and_logits(model, network, tokenizer, texts, tolerance):
    import torch

    for text, ours in zip(texts, syntaxjax.activations(model, texts, logits=True), strict=True):
        encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        (encoding,) = model.tokenizer.encode([text])
        assert (encoded["input_ids"], encoded["offset_mapping"]) == (encoding.ids, encoding.offsets)
        assert tokenizer(text)["input_ids"] in (
            ours["ids"],
            ours["ids"][model.objective.causal :],
        )
        with torch.no_grad():
            theirs = network(torch.tensor([ours["ids"]])).logits[0].numpy()
        np.testing.assert_allclose(ours["logits"], theirs, atol=tolerance, rtol=0)


@pytest.mark.parametrize(("name", "settings"), VARIANTS, ids=str)
def test_each_variant_exports_with_the_same_ids_logits_and_gradients(
    dataset, tmp_path, name, settings
):
    import torch

    model = with_random_weights(config_for(dataset, settings, name))
    (folder,) = syntaxjax.export(model, tmp_path / "model")
    network, tokenizer = in_pytorch(folder, model.objective.causal)
    assert_same_ids_and_logits(model, network, tokenizer, SENTENCES[:1] + AWKWARD_TEXT, 1e-4)

    # As this version of transformers saves it: with its own names for the settings, and in shards.
    network.save_pretrained(tmp_path / "saved", max_shard_size="20KB")
    tokenizer.save_pretrained(tmp_path / "saved")
    scores = [
        syntaxjax.score_sentences(each, SENTENCES[2:3]) for each in (model, tmp_path / "saved")
    ]
    assert scores[0] == scores[1]

    ids = tokenizer(SENTENCES[0])["input_ids"]
    labels, rows = (
        np.roll(ids, 1),
        stack([{"tokens": ids, "causal": model.objective.causal}], 1, len(ids)),
    )

    def loss(params):
        ours = bind(model.architecture, params)
        return cross_entropy(ours.logits(ours.body(rows).final[0]), labels).mean()

    logits = network(torch.tensor([ids])).logits[0]
    torch.nn.functional.cross_entropy(logits, torch.tensor(labels)).backward()
    # Exporting the gradient as if it were weights gives it PyTorch's names and shapes.
    gradient = dataclasses.replace(model, params=jax.jit(jax.grad(loss))(model.params))
    renamed, _ = in_pytorch(syntaxjax.export(gradient, tmp_path / "g")[0], model.objective.causal)
    for (key, theirs), ours in zip(network.named_parameters(), renamed.parameters(), strict=True):
        if theirs.grad is None:  # an untied head keeps a second, unused copy of its bias
            assert key in ("cls.predictions.bias", "lm_head.bias")
            continue
        np.testing.assert_allclose(ours.detach(), theirs.grad, atol=2e-5, rtol=1e-4, err_msg=key)


@pytest.mark.parametrize("by_width", [True, False])
def test_a_gpt2_that_scales_attention_by_depth_loads_and_exports(causal, tmp_path, by_width):
    (folder,) = syntaxjax.export(causal, tmp_path / "usual")
    options = {"scale_attn_by_inverse_layer_idx": True, "scale_attn_weights": by_width}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | options))
    model = syntaxjax.load_model(folder)
    (again,) = syntaxjax.export(model, tmp_path / "again")
    for saved in (folder, again):
        assert_same_ids_and_logits(model, *in_pytorch(saved, causal=True), SENTENCES[2:3], 1e-4)
    with pytest.raises(AssertionError):
        assert_same_ids_and_logits(causal, *in_pytorch(again, causal=True), SENTENCES[2:3], 1e-3)


@pytest.mark.parametrize("name", ["bert-base-uncased", "roberta-base", "gpt2"])
def test_published_models_have_the_same_logits_and_scores(name):
    import torch

    model = syntaxjax.load_model(name)
    network, tokenizer = in_pytorch(name, model.objective.causal)
    # gpt2's logits reach -150. In float32, rounding shifts all those of a position together, by
    # 5e-4 in PyTorch and by 1.4e-3 in XLA on some CPUs. So both sides multiply in float64.
    network.double()
    texts = SENTENCES[:1] + AWKWARD_TEXT
    double = dataclasses.replace(model, architecture=model.architecture.replace(dtype="float64"))
    with jax.enable_x64():
        assert_same_ids_and_logits(double, network, tokenizer, texts, 1e-3)
    # A shared shift changes no probability, so those must agree in float32.
    for ours in syntaxjax.activations(model, texts, logits=True):
        with torch.no_grad():
            theirs = network(torch.tensor([ours["ids"]])).logits[0].log_softmax(-1)
        np.testing.assert_allclose(jax.nn.log_softmax(ours["logits"]), theirs, atol=1e-3, rtol=0)

    def log_probability(ids, at, label):
        with torch.no_grad():
            return network(torch.tensor([ids])).logits[0, at].log_softmax(-1)[label].item()

    text = "The souvenirs were unaffordable."
    encoded = tokenizer(text)
    ids, words = encoded["input_ids"], encoded.word_ids()
    if model.objective.causal:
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


@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M",  # stored in bfloat16
        "EleutherAI/pythia-70m",  # stored in float16
        "answerdotai/ModernBERT-base",
        "distilbert/distilbert-base-uncased",
        "FacebookAI/xlm-roberta-base",
        "google-bert/bert-base-multilingual-cased",
    ],
)
def test_newer_published_models_have_the_same_scores(name):
    import torch

    model, text = syntaxjax.load_model(name), "The souvenirs were unaffordable."
    network, tokenizer = in_pytorch(name, model.objective.causal)
    ids = torch.tensor(tokenizer(text)["input_ids"])
    with torch.no_grad():
        if model.objective.causal:
            logits = network(torch.cat([torch.tensor([tokenizer.bos_token_id]), ids[:-1]])[None])
            logits, labels = logits.logits[0], ids
        else:
            hidden = torch.eye(len(ids), dtype=torch.bool)[1:-1]
            logits = network(torch.where(hidden, tokenizer.mask_token_id, ids)).logits[hidden]
            labels = ids[1:-1]
    expected = -torch.nn.functional.cross_entropy(logits, labels, reduction="sum").item()
    assert syntaxjax.score_sentences(model, [text]) == [pytest.approx(expected, abs=2e-2)]
