"""Continuing prompts with a key-value cache, beside reading each text whole and transformers."""

import dataclasses

import jax
import numpy as np
import pytest
from support import command, log_probabilities

import syntaxjax
from syntaxjax.config.catalogue import Catalogue
from syntaxjax.inference.generation import generate_tokens
from syntaxjax.models.networks import param_shapes
from syntaxjax.models.transformer import Transformer
from syntaxjax.objectives.hybrid import Hybrid

_SHARED_KEYS = {"model.key_value_heads": 2, "model.rotary_base": 50}
FAMILIES = {
    "gpt2": {},
    "gpt_neox": {"model.rotary_base": 50},
    "llama": _SHARED_KEYS,
    "qwen2": _SHARED_KEYS,
    "qwen3": _SHARED_KEYS,
    "modernbert": {"modernbert.local_window": 2, "modernbert.global_every": 2},
    "bert": {},
    "roberta": {},
}
PROMPTS = [list(range(300, 300 + length)) for length in (1, 9, 4, 59)]
LIMIT = 64


def random_model(causal, name, **changes):
    """Its weights are large, so that each token depends on all that came before."""
    family = Catalogue().find(syntaxjax.Family, name)
    family = family(**{key.partition(".")[2]: value for key, value in FAMILIES[name].items()})
    sizes = causal.architecture.vocab_size, 2, 32, 4, 32, LIMIT, name not in ("bert", "roberta")
    shape = syntaxjax.Architecture(name, *sizes, padding_id=causal.tokenizer.padding_id)
    architecture = family.architecture(shape).replace(tie_embeddings=False, **changes)
    random = np.random.default_rng(0)

    def draw(path, x):
        return random.normal(path[-1].key == "scale", 0.3, x.shape).astype(np.float32)

    params = jax.tree.map_with_path(draw, param_shapes(architecture))
    return dataclasses.replace(
        causal, architecture=architecture, family=family, params=params, run=None
    )


class Shifted(Transformer):
    def embed(self, rows):
        x = super().embed(rows)
        return x.at[:, 1:].add(x[:, :-1])


class OwnBody(syntaxjax.LanguageModel):
    @classmethod
    def make_body(cls, architecture, rngs):
        return Shifted(architecture, rngs)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"local_window": 2, "global_every": 2}),
        ("gpt2", {"positions": "relative"}),
        ("gpt2", {"network": OwnBody}),
    ],
    ids=["rotary, shared keys and windows", "relative", "a body that mixes tokens"],
)
def test_each_token_is_the_likeliest_after_the_whole_text(causal, name, changes):
    model = random_model(causal, name, **changes)
    outputs = generate_tokens(model, PROMPTS, max_tokens=12)
    assert list(map(len, outputs)) == [12, 12, 12, LIMIT - 59]
    for prompt, ids in zip(PROMPTS, outputs, strict=True):
        likeliest = log_probabilities(model, prompt + ids).argmax(axis=-1)
        assert likeliest[len(prompt) - 1 : -1].tolist() == ids


def test_a_text_stops_at_its_end_token_while_the_others_go_on(causal):
    model = random_model(causal, "llama", local_window=2, global_every=2)
    outputs = generate_tokens(model, PROMPTS, max_tokens=12)
    last, end, table = outputs[1][5], model.tokenizer.special("end"), model.params["output"]
    table["embedding"][[last, end]] = table["embedding"][[end, last]]
    expected = [ids[: ids.index(last)] if last in ids else ids for ids in outputs]
    assert generate_tokens(model, PROMPTS, max_tokens=12) == expected
    assert len(expected[1]) < 12 == max(map(len, expected))


def test_a_run_or_a_hybrid_continues_text_after_its_start_token(causal, capsys):
    texts, tokenizer = ["The dogs near", "", "The"], causal.tokenizer
    expected = []
    for encoding in tokenizer.encode(texts[::2]):
        ids = [tokenizer.special("start"), *encoding.ids]
        for _ in range(2):
            ids.append(log_probabilities(causal, ids)[-1].argmax())
        expected.append(tokenizer.decode(ids[1:]))
    flags = "--model", causal.name, "--max_tokens", 2, "--text", *texts
    outputs = command(capsys, "generate", *flags)["outputs"]
    assert [*map(str.__add__, texts, outputs)] == [expected[0], "", expected[1]]
    hybrid = dataclasses.replace(causal, objective=Hybrid())
    assert syntaxjax.generate(hybrid, texts, max_tokens=2) == outputs


def test_a_published_model_gets_no_start_token_unless_its_tokenizer_adds_one(causal):
    """An edit stays with its token of the text, which `activations` lists after a start token."""
    model = random_model(causal, "llama", local_window=2, global_every=2)
    model = dataclasses.replace(model, tokenizer=causal.tokenizer.with_frame([], []))
    text, tokenizer = "The dogs near", model.tokenizer
    prompt = tokenizer.encode([text])[0].ids

    def edited(position):
        return syntaxjax.intervene(model, "residual", lambda x: -x, layers=2, positions=position)

    for ours, reference in ((model, model), (edited(len(prompt)), edited(len(prompt) - 1))):
        ids = generate_tokens(reference, [prompt] * len(PROMPTS), 12)[0]
        outputs = syntaxjax.generate(ours, [text] * len(PROMPTS), max_tokens=12)
        assert text + outputs[0] == tokenizer.decode(prompt + ids)


def test_mistakes_are_named(causal):
    never_causal = dataclasses.replace(causal, objective=Hybrid(causal_share=0.0))
    for model, text, options, message in [
        (never_causal, "The", {}, "fill in masks only"),
        (causal, "The dogs " * 40, {}, r"Input 2 has \d+ tokens, and the model takes 64"),
        (causal, "The", {"beams": 2}, "for a T5"),
    ]:
        with pytest.raises(syntaxjax.UserError, match=message):
            syntaxjax.generate(model, ["A", text], **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_continues_as_transformers_does(causal, tmp_path, name):
    import torch
    import transformers

    model, end = random_model(causal, name), causal.tokenizer.special("end")
    (folder,) = syntaxjax.export(model, tmp_path / "model")
    network = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32").eval()
    for prompt, ids in zip(PROMPTS, generate_tokens(model, PROMPTS, 12), strict=True):
        most = min(12, LIMIT - len(prompt))
        options = {"max_new_tokens": most, "do_sample": False}
        if name == "roberta":  # `generate` would count its positions from 0, unlike its training
            first = 1 + model.architecture.padding_id
            options["position_ids"] = first + torch.arange(len(prompt))[None]
        theirs = network.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()
        assert ids == [token for token in theirs if token != end]
