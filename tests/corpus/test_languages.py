"""Every command agrees on what a word is, in each script, and sees the text as it is written."""

import dataclasses
import random
import unicodedata

import numpy as np
import pytest
from support import config_for, logged, write

import syntaxjax
from syntaxjax.corpus.parsing.segmenter import train_segmenter
from syntaxjax.corpus.readers.treebank import read_treebank
from syntaxjax.corpus.sentence import POS_COLUMNS, Sentence
from syntaxjax.corpus.tokenizers.alignment import (
    encode_word_by_word,
    words_for_scoring,
    words_of_pieces,
)
from syntaxjax.corpus.tokenizers.tokenizer import load_tokenizer
from syntaxjax.inference.text import Text


def nfd(text):
    return unicodedata.normalize("NFD", text)


def conllu(text, rows):
    """Each row is `ID FORM TAG HEAD RELATION`, or a token's `IDS FORM`. A + is a space."""
    lines = [f"# text = {text}"]
    for row in rows.split(";"):
        number, form, tag, head, relation = [*row.split(), "_", "_", "_"][:5]
        form = form.replace("+", " ")
        lines.append("\t".join([number, form, form, tag, "_", "_", head, relation, "_", "_"]))
    return "\n".join(lines) + "\n\n"


# Each language's text, its tree, and its words as they are written.
SAMPLES = {
    "zh": (
        "小猫喜欢鱼。",
        "1 小猫 NOUN 2 nsubj; 2 喜欢 VERB 0 root; 3 鱼 NOUN 2 obj; 4 。 PUNCT 2 punct",
        "小猫|喜欢|鱼|。",
    ),
    "ja": (
        "子猫がパンを食べる。",
        "1 子猫 NOUN 5 nsubj; 2 が ADP 1 case; 3 パン NOUN 5 obj; 4 を ADP 3 case;"
        "5 食べる VERB 0 root; 6 。 PUNCT 5 punct",
        "子猫|が|パン|を|食べる|。",
    ),
    "he": (
        "ישן בהר.",
        "1 ישן VERB 0 root; 2-4 בהר; 2 ב ADP 4 case; 3 ה_ DET 4 det; 4 הר NOUN 1 obl;"
        "5 . PUNCT 1 punct",
        "ישן|ב||הר|.",
    ),
    "ar": (
        "ذهب للبيت ومدرسته.",
        "1 ذهب VERB 0 root; 2-3 للبيت; 2 ل ADP 3 case; 3 البيت NOUN 1 obl; 4-6 ومدرسته;"
        "4 و CCONJ 5 cc; 5 مدرسة NOUN 3 conj; 6 ه PRON 5 nmod; 7 . PUNCT 1 punct",
        "ذهب|ل|لبيت|و|مدرست|ه|.",
    ),
    "ko": (  # the text is decomposed, and the forms are not
        nfd("고양이가 잔다."),
        "1 고양이가 NOUN 2 nsubj; 2 잔다 VERB 0 root; 3 . PUNCT 2 punct",
        nfd("고양이가|잔다|."),
    ),
    "vi": (
        nfd("Học sinh nấu phở."),
        nfd("1 Học+sinh NOUN 2 nsubj; 2 nấu VERB 0 root; 3 phở NOUN 2 obj; 4 . PUNCT 2 punct"),
        nfd("Học sinh|nấu|phở|."),
    ),
}


def written(sentence):
    return "|".join(sentence.text[word.start : word.end] for word in sentence.words)


@pytest.fixture(params=SAMPLES)
def language(request):
    return request.param


@pytest.fixture
def treebank(language, tmp_path):
    return write(tmp_path / "trees.conllu", conllu(*SAMPLES[language][:2]))


def test_prepare_and_uas_see_the_same_pieces_words_and_arcs(masked, prepared, language, treebank):
    dataset = prepared(treebank)
    (sentence,), columns = dataset.train, dataset.train.columns
    assert (sentence.text, written(sentence)) == SAMPLES[language][::2]

    (encoding,) = dataset.tokenizer.encode([sentence.text])
    owners = words_of_pieces(encoding.offsets, [(w.start, w.end) for w in sentence.words])
    assert encode_word_by_word(dataset.tokenizer, sentence) == (encoding.ids, owners)
    assert columns["token_id"].tolist() == encoding.ids
    assert columns["token_piece"].tolist() == [i - owners.index(w) for i, w in enumerate(owners)]
    for index, word in enumerate(sentence.words):
        if word.tag == "NOUN":
            first = owners.index(index)
            assert POS_COLUMNS[columns["token_pos"][first]] == "NOUN"
            assert owners[first + columns["token_parent"][first]] == word.head - 1

    model = dataclasses.replace(masked, trained_length=64)
    result, counts = syntaxjax.attention_uas(model, treebank), dataset.train.counts
    assert result["words"] == counts["arcs"] - 1  # the full stop's
    assert result["arcs_without_pieces"] == counts["arcs_without_pieces"] == (language == "he")


def test_a_hebrew_noun_keeps_its_tag_and_arc_in_a_token_of_one_piece(prepared, cases):
    dataset = prepared(cases / "treebanks/hebrew.conllu", tokenizer=None, vocab_size=2000)
    assert written(dataset.train[0]) == "ה|כלב|ישן|ב||גינה|."
    columns = {name: column[:4].tolist() for name, column in dataset.train.columns.items()}
    assert [POS_COLUMNS[tag] for tag in columns["token_pos"]] == ["NOUN", "VERB", "NOUN", "."]
    assert columns["token_parent"] == [1, 0, -1, -2]


def test_a_trained_vocabulary_keeps_chinese_words_apart(prepared, cases):
    dataset = prepared(cases / "treebanks/chinese_longer.conllu", tokenizer=None)
    counts = dataset.train.counts
    assert (counts["words_without_pieces"], counts["arcs_without_pieces"]) == (0, 0)


def test_word_budgets_count_the_treebanks_chinese_words(prepared, cases, tmp_path):
    dataset = prepared(cases / "treebanks/chinese_longer.conllu")
    words = sum(len(sentence.words) for sentence in dataset.train)
    assert dataset.train.counts["whitespace_words"] == dataset.manifest["words"] == words
    syntaxjax.train(config_for(dataset.path, {"train.words": words}), tmp_path / "run")
    assert 0.7 * words < logged(tmp_path / "run", "words_seen")[-1] <= words


def test_unparsed_chinese_counts_characters_and_says_so(prepared, cases, caplog):
    file = cases / "text/chinese.txt"
    dataset = prepared(file)
    characters = len("".join(file.read_text().split()))
    assert dataset.train.counts["whitespace_words"] == dataset.manifest["words"] == characters
    assert np.sum(dataset.train.columns["token_piece"] == 0) == characters
    assert "each character counts as a word" in caplog.text


@pytest.mark.parametrize(
    "lines",
    [["小猫 喜欢 新鲜 的 鱼 。"], ["Geese honk."] * 200 + ["小猫喜欢鱼。"]],
    ids=["split", "quoted"],
)
def test_white_space_counts_where_it_sets_the_words_apart(prepared, lines, caplog):
    assert prepared(lines).train.counts["whitespace_words"] == len(" ".join(lines).split())
    assert "each character" not in caplog.text


@pytest.mark.parametrize("language", ["zh", "ja"])
def test_within_word_l2r_masks_the_treebanks_words(masked, language, treebank):
    model = dataclasses.replace(masked, trained_length=64)
    ((_, framed),) = Text(model, treebank, None).sequences(model)
    words = [framed.tokens[framed.word_ids == word] for word in range(framed.word_ids.max() + 1)]
    assert "|".join(masked.tokenizer.decode(ids) for ids in words) == SAMPLES[language][2]


def test_within_word_l2r_never_masks_a_whole_chinese_sentence(masked, caplog):
    text = "猫喜欢鱼"
    (encoding,) = masked.tokenizer.encode([text])
    assert words_for_scoring(Sentence(text), encoding) == [start for start, _ in encoding.offsets]
    (score,) = syntaxjax.score_sentences(masked, [text], scoring="within_word_l2r")
    assert "takes each character for a word" in caplog.text
    result = syntaxjax.perplexity(masked, [text], scoring="within_word_l2r")
    assert score == pytest.approx(-result["nats_per_token"] * len(encoding), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("text", [nfd("Học sinh nấu phở"), nfd("고양이가 잔다"), "ذَهَبَ لِلْبَيْتِ"])
def test_within_word_l2r_does_not_end_a_word_at_an_accent(text):
    (encoding,) = load_tokenizer("FacebookAI/roberta-base").encode([text])
    assert len(set(words_for_scoring(Sentence(text), encoding))) == len(text.split())


@pytest.mark.slow
def test_uas_gives_xlm_r_the_chinese_that_it_trained_on(cases):
    tokenizer = load_tokenizer("FacebookAI/xlm-roberta-base")
    for sentence in read_treebank(cases / "treebanks/chinese.conllu"):
        assert (
            encode_word_by_word(tokenizer, sentence)[0] == tokenizer.encode([sentence.text])[0].ids
        )


def test_a_tokenizer_that_does_not_compose_is_warned_of(prepared, cases, tmp_path, caplog):
    prepared(cases / "text/decomposed.txt", "composing")
    assert "NFD" not in caplog.text
    vocabulary = write(tmp_path / "cased" / "vocab.txt", "[UNK]\n[CLS]\n[SEP]\nCon\nmèo\n")
    prepared(cases / "text/decomposed.txt", tokenizer=vocabulary.parent)
    assert "decomposed characters (NFD)" in caplog.text


def test_the_segmenter_finds_known_words_in_new_orders():
    lexicon = [
        "小猫",
        "喜欢",
        "新鲜",
        "的",
        "鱼",
        "邻居",
        "修好",
        "了",
        "门",
        "图书馆",
        "Linux",
        "。",
    ]
    generator = random.Random(0)

    def example():
        words = generator.sample(lexicon, 6)
        ends = np.cumsum([len(word) for word in words]).tolist()
        return "".join(words), list(zip([0, *ends], ends, strict=False))

    segmenter = train_segmenter([example() for _ in range(100)], seed=0)
    for text, words in (example() for _ in range(20)):
        assert segmenter.split(text) == words


@pytest.mark.slow
def test_a_trained_parser_finds_the_treebanks_words(prepared, language, tmp_path, caplog):
    text, rows, words = SAMPLES[language]
    trees = write(tmp_path / "trees.conllu", conllu(text, rows) * 60)
    result = syntaxjax.train_parser(trees, tmp_path / "parser", language=language, epochs=8)
    assert result["scores"]["dev"]["word_f1"] == 1
    assert result["read"]["trees"] == 60
    (sentence,) = prepared(write(tmp_path / "raw.txt", text), parser=tmp_path / "parser").train
    assert (sentence.text, written(sentence)) == (text, words.replace("||", "|"))
    gold = [word for word in next(read_treebank(trees)).words if word.start < word.end]
    assert [word.tag for word in sentence.words] == [word.tag for word in gold]
    assert "no spaces" not in caplog.text


@pytest.mark.slow
def test_new_chinese_text_is_split_into_the_treebanks_words(prepared, cases, tmp_path):
    trees = cases / "treebanks/chinese_longer.conllu"
    syntaxjax.train_parser(trees, tmp_path / "parser", language="zh", epochs=2)
    dataset = prepared(cases / "text/chinese.txt", parser=tmp_path / "parser", tokenizer=None)
    forms = [word.form for sentence in dataset.train for word in sentence.words]
    assert {"小猫", "喜欢", "邻居", "修好", "了", "门"} <= set(forms)
    assert dataset.train.counts["whitespace_words"] == len(forms)


@pytest.mark.slow
def test_a_parser_that_cannot_split_chinese_is_warned_of(prepared, cases, caplog):
    prepared(cases / "text/chinese.txt", parser="en_core_web_sm")
    assert "makes a word of whole phrases" in caplog.text
