"""A published model's text gets the special tokens that its own tokenizer names."""

import json
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
from support import SENTENCES, write
from tokenizers import models, pre_tokenizers, processors, trainers

import syntaxjax
from syntaxjax.corpus.tokenizers.tokenizer import load_tokenizer

BERT = {"cls_token": "[CLS]", "sep_token": "[SEP]", "mask_token": "[MASK]"}
GPT = {"bos_token": "<bos>", "eos_token": "<eos>"}


def tokenizer_folder(folder, named, frame="$A", dropout=None, **config):
    """Byte-level BPE, with the named tokens at the end of its vocabulary."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(SENTENCES, trainer)
    backend.model.dropout = dropout
    backend.add_special_tokens(list(named.values()))
    ids = [(token, backend.token_to_id(token)) for token in named.values()]
    backend.post_processor = processors.TemplateProcessing(single=frame, special_tokens=ids)
    write(folder / "tokenizer.json", backend.to_str())
    config = named | {"tokenizer_class": "TokenizersBackend"} | config
    write(folder / "tokenizer_config.json", json.dumps(config))
    return backend


def tiny_model(folder, model_type, vocab_size):
    import torch
    import transformers

    torch.manual_seed(0)
    shape = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=vocab_size, initializer_range=0.5, **shape
    )
    head = "AutoModelForCausalLM" if model_type == "gpt2" else "AutoModelForMaskedLM"
    model = getattr(transformers, head).from_config(config).eval()
    model.save_pretrained(folder)
    return model


def log_probability(model, ids, position, token):
    import torch

    logits = model(torch.tensor([ids])).logits
    return logits[0, position].log_softmax(-1)[token].item()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("named", "options", "start", "not_in_model"),
    [
        (GPT | BERT, {}, "<bos>", 0),
        (GPT | BERT, {"frame": "[CLS] $A [SEP]"}, "<bos>", 0),
        ({"eos_token": "<eos>"}, {}, "<eos>", 0),
        ({"eos_token": "<eos>"} | BERT, {}, "<eos>", 0),
        (BERT, {"frame": "[CLS] $A [SEP]"}, "[CLS]", 0),
        ({"bos_token": "<bos>"}, {}, "<bos>", 0),
        (GPT, {"dropout": 0.5}, "<bos>", 0),
        (GPT | {"pad_token": "[PAD]"}, {}, "<bos>", 1),
    ],
    ids=["cls", "cls added", "eos", "eos and cls", "cls only", "bos", "dropout", "pad beyond"],
)
def test_a_causal_model_starts_from_bos_or_else_its_end_token(
    tmp_path, named, options, start, not_in_model
):
    backend = tokenizer_folder(tmp_path / "model", named, **options)
    backend.model.dropout = None
    model = tiny_model(tmp_path / "model", "gpt2", backend.get_vocab_size() - not_in_model)
    ids = [backend.token_to_id(start), *backend.encode(SENTENCES[0], add_special_tokens=False).ids]
    expected = sum(log_probability(model, ids, at - 1, ids[at]) for at in range(1, len(ids)))
    (exported,) = syntaxjax.export(tmp_path / "model", tmp_path / "exported")
    for folder in (tmp_path / "model", exported):
        scores = syntaxjax.score_sentences(folder, SENTENCES[:1])
        np.testing.assert_allclose(scores, [expected], atol=1e-3)
    unstarted = sum(log_probability(model, ids[1:], at - 2, ids[at]) for at in range(2, len(ids)))
    scores = syntaxjax.score_sentences(exported, SENTENCES[:1], scoring="causal_no_bos")
    np.testing.assert_allclose(scores, [unstarted], atol=1e-3)
    kept = list(named.items())[: len(named) - not_in_model]
    saved = json.loads((exported / "tokenizer_config.json").read_text())
    assert set(kept) <= {(key, str(value)) for key, value in saved.items()}


@pytest.mark.slow
@pytest.mark.parametrize("frame", ["$A", "[CLS] $A", "<bos> [CLS] $A <eos>"])
def test_a_masked_models_text_is_framed_as_its_tokenizer_frames_it(tmp_path, frame):
    backend = tokenizer_folder(tmp_path / "model", BERT | GPT, frame)
    model = tiny_model(tmp_path / "model", "bert", backend.get_vocab_size())
    encoding, expected = backend.encode(SENTENCES[0]), 0
    for at in np.flatnonzero(np.equal(encoding.special_tokens_mask, 0)):
        masked = [*encoding.ids[:at], backend.token_to_id("[MASK]"), *encoding.ids[at + 1 :]]
        expected += log_probability(model, masked, at, encoding.ids[at])
    (exported,) = syntaxjax.export(tmp_path / "model", tmp_path / "exported")
    for folder in (tmp_path / "model", exported):
        scores = syntaxjax.score_sentences(folder, SENTENCES[:1], scoring="original")
        np.testing.assert_allclose(scores, [expected], atol=1e-3)


def test_saved_dropout_padding_and_truncation_are_turned_off(tmp_path):
    backend = tokenizer_folder(tmp_path, GPT)
    expected = [backend.encode(sentence).ids for sentence in SENTENCES]
    backend.model.dropout = 0.5
    backend.enable_truncation(4)
    backend.enable_padding(length=64)
    write(tmp_path / "tokenizer.json", backend.to_str())
    for name in (tmp_path, tmp_path / "tokenizer.json"):
        assert [encoding.ids for encoding in load_tokenizer(name).encode(SENTENCES)] == expected


def test_a_dataset_keeps_each_special_token_for_its_own_kind_of_model(tmp_path):
    tokenizer_folder(tmp_path / "given", GPT | BERT, "[CLS] $A [SEP]")
    syntaxjax.prepare(SENTENCES, tmp_path / "dataset", tokenizer=tmp_path / "given", workers=1)
    masked = load_tokenizer(tmp_path / "dataset")
    for tokenizer, frame in ((masked, "[CLS] [SEP]"), (masked.for_causal(), "<bos> <eos>")):
        tokens = [tokenizer.piece(tokenizer.special(role)) for role in ("start", "end")]
        assert tokens == frame.split()


def test_a_tokenizer_that_adds_nothing_can_be_given_the_frame_of_training(tmp_path):
    backend = tokenizer_folder(tmp_path, BERT)
    (encoding,) = load_tokenizer(tmp_path).with_start_and_end().encode_framed(SENTENCES[:1])
    assert encoding.tokens == ["[CLS]", *backend.encode(SENTENCES[0]).tokens, "[SEP]"]


def test_a_word_that_the_model_lacks_is_not_dropped(tmp_path):
    backend = tokenizer_folder(tmp_path, GPT)
    write(tmp_path / "config.json", json.dumps({"vocab_size": backend.get_vocab_size()}))
    backend.add_tokens(["wug"])
    write(tmp_path / "tokenizer.json", backend.to_str())
    assert load_tokenizer(tmp_path).size == backend.get_vocab_size()


def test_a_tokenizers_own_code_is_never_run(tmp_path):
    backend = tokenizer_folder(
        tmp_path, GPT, tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", None]}
    )
    write(tmp_path / "own.py", f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Own: pass\n")
    assert load_tokenizer(tmp_path).encode(SENTENCES)[0].ids == backend.encode(SENTENCES[0]).ids
    (tmp_path / "tokenizer.json").unlink()
    backend.model.save(str(tmp_path))
    with pytest.raises(syntaxjax.UserError, match="needs the code"):
        load_tokenizer(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_no_tokenizer_needs_pytorch_and_our_own_do_not_need_transformers(dataset, tmp_path):
    tokenizer_folder(tmp_path, GPT)
    program = f"""
import sys; sys.modules['torch'] = None
from syntaxjax.corpus.tokenizers.tokenizer import load_tokenizer
load_tokenizer({str(dataset)!r})
assert "transformers" not in sys.modules
assert load_tokenizer({str(tmp_path)!r}).has("start")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
