"""A published model whose config.json or tokenizer_config.json lacks a key, or has a wrong one."""

import json
import shutil

import pytest
from support import SENTENCES

import syntaxjax
from syntaxjax.corpus.tokenizers.tokenizer import load_tokenizer


@pytest.fixture(scope="module")
def exported(causal, tmp_path_factory):
    return syntaxjax.export(causal, tmp_path_factory.mktemp("published") / "model")[0]


@pytest.fixture
def folder(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "model")


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("tokenizer_config.json", "model_max_length", "512"),
        ("tokenizer_config.json", "added_tokens_decoder", ["a"]),
        ("config.json", "vocab_size", "300"),
        ("config.json", "n_layer", 1.5),
        ("config.json", "tie_word_embeddings", "false"),
        ("config.json", "layer_norm_epsilon", "1e-5"),
        ("config.json", "model_type", ["gpt2"]),
    ],
)
def test_a_key_of_a_wrong_type_is_named(folder, file, key, value):
    edit(folder / file, **{key: value})
    with pytest.raises(syntaxjax.UserError, match=f"{file} of .*, {key} is .*must be"):
        syntaxjax.load_model(folder)


@pytest.mark.parametrize("key", ["bos_token_id", "eos_token_id"])
def test_a_tokenizer_that_names_no_start_takes_the_models(exported, folder, key):
    tokenizer = load_tokenizer(exported).for_causal()
    start, file = tokenizer.special("start"), folder / "tokenizer.json"
    text = file.read_text()
    for number in tokenizer.special_ids:  # so that none is known by its spelling
        text = text.replace(json.dumps(tokenizer.piece(number)), f'"<own{number}>"')
    file.write_text(text)
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    ids = {"bos_token_id": None, "eos_token_id": [start + 1]} | {key: start}
    edit(folder / "config.json", syntaxjax={}, **ids)
    found, expected = (syntaxjax.score_sentences(each, SENTENCES) for each in (folder, exported))
    assert list(found) == list(expected)
