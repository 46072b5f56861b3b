"""For a given tokenizer our ids are those of transformers, or of SentencePiece."""

import json
import shutil
import unicodedata

import pytest
import sentencepiece
from support import AWKWARD_TEXT, write

from syntaxjax import UserError, prepare
from syntaxjax.corpus.tokenizers.tokenizer import load_tokenizer

ACCENTED = ["Con mèo ngủ ở bếp", "고양이가 잔다", "子猫がパンを食べる", "ẹ́ ọ̀ ᾅδης й"]
TEXTS = [
    *AWKWARD_TEXT,
    *ACCENTED,
    *(unicodedata.normalize("NFD", text) for text in ACCENTED),
    "The Baker sleeps.",
    "A wug, two WUGS and a blicket",
    " space first,\ttab and\xa0no-break ",
    "ｶﾞｷﾞ ＡＢ ﬁ ½ ™️ ～ ㄱㅏ",
    "ل\u0651\u064eا ש\u05c1\u05b8ל می\u200cخواهم น้ำ \u0958",
    "\xea\u0323 e\u0302\u0323 \u01a1\u0309 \uac00\u11a8 \xb2\u0301",
]
WORDPIECE = "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nthe\nbaker\n"


def pieces(tokenizer, text):
    return tokenizer.encode([text])[0].tokens


def test_a_cased_vocabulary_alone_stays_cased(cases, tmp_path, caplog):
    uncased = write(tmp_path / "vocab.txt", WORDPIECE).parent
    assert pieces(load_tokenizer(uncased), "The Baker") == ["the", "baker"]
    assert caplog.text == ""
    assert pieces(load_tokenizer(cases / "tokenizers/cased"), "The Baker") == ["The", "Baker"]
    assert "do_lower_case" in caplog.text


def test_a_vocabulary_saved_on_windows_has_the_same_ids(tmp_path):
    clean = write(tmp_path / "clean" / "vocab.txt", WORDPIECE).parent
    saved = write(tmp_path / "saved" / "vocab.txt", "\ufeff" + WORDPIECE.replace("\n", "\r\n"))
    assert load_tokenizer(saved.parent).fingerprint == load_tokenizer(clean).fingerprint


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"vocab.txt": ", 120\ncủa 80\nng@@ 7\n", "bpe.codes": "n g 9\n"}, "PhoBERT"),
        ({"vocab.txt": "the\nbaker\n"}, r"lacks \[UNK\]"),
        ({"vocab.txt": WORDPIECE, "added_tokens.json": '{"wug": 20}'}, "its place is 7"),
        ({"vocab.json": '{"a</w>": 0}', "merges.txt": ""}, "not byte-level"),
        (
            {
                "vocab.txt": WORDPIECE,
                "tokenizer_config.json": '{"tokenizer_class": "BertJapaneseTokenizer"}',
            },
            "needs the code of BertJapaneseTokenizer",
        ),
        (
            {
                "vocab.json": '{"a": 0}',
                "merges.txt": "",
                "tokenizer_config.json": '{"tokenizer_class": "BertTokenizer"}',
            },
            "lacks the files",
        ),
        ({"config.json": '{"model_type": "gpt2"}'}, "has no tokenizer"),
    ],
)
def test_a_folder_that_would_give_other_ids_is_refused(tmp_path, files, message):
    for name, content in files.items():
        write(tmp_path / name, content)
    with pytest.raises(UserError, match=message):
        load_tokenizer(tmp_path)


BERT, CASED = "google-bert/bert-base-uncased", "google-bert/bert-base-cased"
ROBERTA, GPT2 = "FacebookAI/roberta-base", "openai-community/gpt2"
XLM_R, T5 = "FacebookAI/xlm-roberta-base", "google-t5/t5-small"
FAST, VOCABULARY, MERGES = ["tokenizer.json"], ["vocab.txt"], ["vocab.json", "merges.txt"]
PLAIN = {"tokenizer_class": "PreTrainedTokenizerFast"}
WUG = {"content": "wug", "single_word": True, "normalized": True, "special": False}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "files", "config", "added"),
    [
        (BERT, FAST, {}, {}),
        (BERT, FAST, {"do_lower_case": False}, {}),
        (BERT, FAST, {"strip_accents": False, "tokenize_chinese_chars": False}, {}),
        (CASED, FAST, {"do_lower_case": True}, {}),
        (CASED, FAST, {"do_lower_case": True} | PLAIN, {}),
        (CASED, VOCABULARY, {"do_lower_case": False}, {"blicket": 28997, "wug": 28996}),
        (BERT, VOCABULARY, {}, {"wug": 30522}),
        (BERT, VOCABULARY, {"added_tokens_decoder": {"30522": WUG}}, {}),
        (BERT, FAST, {}, {"wug": 30522}),
        (ROBERTA, FAST, {"add_prefix_space": True}, {}),
        (ROBERTA, MERGES, {"add_prefix_space": True}, {"wug": 50265}),
        (GPT2, FAST, {"add_prefix_space": True}, {}),
        (GPT2, FAST, {"add_prefix_space": True} | PLAIN, {}),
        (GPT2, MERGES, {}, {}),
        (XLM_R, FAST, {}, {}),
        (T5, FAST, {"add_prefix_space": False}, {}),
    ],
)
def test_ids_are_those_of_transformers(tmp_path, name, files, config, added):
    from huggingface_hub import hf_hub_download
    from transformers import AutoTokenizer

    for file in ["config.json", *files]:
        shutil.copy(hf_hub_download(name, file), tmp_path / file)
    write(tmp_path / "tokenizer_config.json", json.dumps(config))
    if added:
        write(tmp_path / "added_tokens.json", json.dumps(added))
    expected = AutoTokenizer.from_pretrained(tmp_path)(TEXTS)["input_ids"]
    assert [each.ids for each in load_tokenizer(tmp_path).encode_framed(TEXTS)] == expected


@pytest.mark.slow
@pytest.mark.parametrize("config", [{}, {"add_prefix_space": False}])
def test_a_prefix_space_in_tokenizer_json_alone_is_not_added(tmp_path, config):
    from huggingface_hub import hf_hub_download
    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained(GPT2, add_prefix_space=True).save_pretrained(tmp_path)
    shutil.copy(hf_hub_download(GPT2, "config.json"), tmp_path / "config.json")
    write(tmp_path / "tokenizer_config.json", json.dumps(config))
    expected = AutoTokenizer.from_pretrained(tmp_path)(TEXTS)["input_ids"]
    assert [each.ids for each in load_tokenizer(tmp_path).encode(TEXTS)] == expected


@pytest.mark.parametrize("name", ["RobertaTokenizer", "BertTokenizer", "LlamaTokenizer"])
def test_a_class_does_not_overrule_the_rules_of_tokenizer_json(dataset, tmp_path, name):
    shutil.copy(dataset / "tokenizer" / "tokenizer.json", tmp_path)
    write(tmp_path / "tokenizer_config.json", json.dumps({"tokenizer_class": name}))
    assert load_tokenizer(tmp_path).fingerprint == load_tokenizer(dataset).fingerprint


@pytest.mark.slow
def test_smollm2_keeps_the_rule_for_digits_that_its_class_lacks():
    import tokenizers
    from huggingface_hub import hf_hub_download

    name, text = "HuggingFaceTB/SmolLM2-135M", "It was  1984."
    as_trained = tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    assert load_tokenizer(name).encode([text])[0].ids == as_trained.encode(text).ids


def test_one_vocabulary_with_and_without_capitals_is_two_tokenizers(cases, tmp_path):
    shutil.copy(cases / "tokenizers/cased/vocab.txt", tmp_path)
    write(tmp_path / "tokenizer_config.json", '{"do_lower_case": true}')
    text = cases / "text/plain.txt"
    prepare(text, tmp_path / "out", tokenizer=tmp_path)
    with pytest.raises(UserError, match="another dataset"):
        prepare(text, tmp_path / "out", tokenizer=cases / "tokenizers/cased")


@pytest.mark.slow
@pytest.mark.parametrize("name", [BERT, ROBERTA, GPT2, T5, "google/flan-t5-small"])
def test_a_dataset_with_tokenizer_json_as_it_is_suits_the_model(cases, tmp_path, name):
    from huggingface_hub import hf_hub_download

    text = cases / "text/plain.txt"
    made = prepare(text, tmp_path, tokenizer=hf_hub_download(name, "tokenizer.json"))
    assert load_tokenizer(name).encodes_like(load_tokenizer(tmp_path))
    assert prepare(text, tmp_path, tokenizer=name) == made


def assert_same_pieces(file, texts, tmp_path):
    expected = sentencepiece.SentencePieceProcessor(model_file=str(file)).encode(texts)
    load_tokenizer(file).save(tmp_path / "saved")
    tokenizer = load_tokenizer(tmp_path / "saved")
    encodings = tokenizer.encode(texts)
    assert [encoding.ids for encoding in encodings] == expected
    return encodings


@pytest.mark.parametrize("rules", ["nmt_nfkc", "nmt_nfkc_cf", "identity"])
@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_a_model_file_gives_sentencepieces_ids(tmp_path, kind, rules):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS * 3),
        model_prefix=str(tmp_path / "own"),
        model_type=kind,
        normalization_rule_name=rules,
        vocab_size=500,
        hard_vocab_limit=False,
        byte_fallback=True,
        minloglevel=2,
    )
    assert_same_pieces(tmp_path / "own.model", TEXTS, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "file"), [(XLM_R, "sentencepiece.bpe.model"), (T5, "spiece.model")]
)
def test_a_published_model_file_keeps_tone_marks(cases, tmp_path, name, file):
    from huggingface_hub import hf_hub_download

    lines = (cases / "text/decomposed.txt").read_text().splitlines()
    first, *_ = assert_same_pieces(hf_hub_download(name, file), lines + TEXTS, tmp_path)
    words = [lines[0][: start + 1].count(" ") for start, _ in first.offsets]
    assert words == first.word_ids
