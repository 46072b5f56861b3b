import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import AWKWARD_TEXT

import syntaxjax
from syntaxjax.corpus.sentence import Sentence, Word
from syntaxjax.corpus.tokenizers.alignment import encode_word_by_word, words_of_pieces
from syntaxjax.corpus.tokenizers.tokenizer import load_tokenizer


@pytest.fixture(scope="module")
def tokenizer(dataset):
    return load_tokenizer(dataset)


@pytest.mark.parametrize("text", [AWKWARD_TEXT[0][:-4], *AWKWARD_TEXT[2:], "type <mask> or </s>"])
def test_any_text_is_spelled_without_special_tokens(tokenizer, text):
    (encoding,) = tokenizer.encode([text])
    assert not set(encoding.ids) & set(tokenizer.special_ids)
    assert tokenizer.decode(encoding.ids).replace(",", "，") == text.replace(",", "，")


def test_a_piece_goes_to_the_word_that_it_overlaps_most():
    words = [(0, 2), (2, 5), (6, 9)]  # do|n't cry
    assert words_of_pieces([(0, 3), (3, 5), (5, 6), (6, 9)], words) == [0, 1, 2, 2]
    assert words_of_pieces([(0, 5), (5, 9)], words) == [1, 2]


@given(forms=st.lists(st.text("theas.'é🙂", min_size=1, max_size=5), min_size=1, max_size=6))
def test_word_by_word_encoding_gives_each_word_its_own_pieces(tokenizer, forms):
    ends = list(itertools.accumulate(map(len, forms)))
    words = tuple(Word(form, end - len(form), end) for form, end in zip(forms, ends, strict=True))
    ids, owners = encode_word_by_word(tokenizer, Sentence("".join(forms), words))
    for index, form in enumerate(forms):
        own = [token for token, owner in zip(ids, owners, strict=True) if owner == index]
        assert tokenizer.decode(own).strip() == form


def test_byte_level_bpe_spells_any_text_and_keeps_the_arcs(synthetic, dataset, tmp_path):
    first, again = (
        syntaxjax.prepare(synthetic[1], tmp_path / name, vocab_size=400, byte_level=True, workers=1)
        for name in "ab"
    )
    assert first["tokenizer_fingerprint"] == again["tokenizer_fingerprint"]  # as shards need
    assert (first["vocab_size"], first["train"].get("arcs_without_pieces", 0)) == (400, 0)
    tokenizer = load_tokenizer(tmp_path / "a")
    for text in [*AWKWARD_TEXT[1:], "type <mask> or </s>\x00"]:
        (encoding,) = tokenizer.encode([text])
        assert not set(encoding.ids) & set(tokenizer.special_ids)
        assert tokenizer.decode(encoding.ids) == " " + text
    assert [tokenizer.piece(id_) for id_ in tokenizer.encode(["the the"])[0].ids] == ["Ġthe"] * 2
    with pytest.raises(syntaxjax.UserError):
        syntaxjax.prepare(synthetic[1], tmp_path / "a", vocab_size=400, workers=1)
