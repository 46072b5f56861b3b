"""Training a vocabulary: SentencePiece's BPE, byte-level BPE as GPT-2 has, or whole words."""

import collections
import io
import itertools
import tempfile
from collections.abc import Iterable
from pathlib import Path

import sentencepiece
import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers

from syntaxjax.corpus.tokenizers.sentencepiece_model import (
    SPACE,
    SPECIAL_TOKENS,
    ModelProto,
    convert,
)
from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer

MIN_VOCAB_SIZE = 300
#: In the training text, a place that no piece may span. It cannot be printed.
WORD_BOUNDARY = "\x00"
_BOUNDARY_AS_BYTE = "\u0100"  # how byte-level BPE spells it
_RESERVED = len(set(SPECIAL_TOKENS.values())) + 256  # bytes spell whatever the pieces cannot
_MAX_UNIT_CHARACTERS = 200


def _normalizer(lowercase: bool) -> normalizers.Normalizer:
    if lowercase:
        return normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    return normalizers.Sequence([normalizers.NFC()])


def _pre_tokenizer() -> pre_tokenizers.PreTokenizer:
    """Splits at spaces and around each punctuation mark, which parsers treat as a word."""
    return pre_tokenizers.Sequence(
        [
            pre_tokenizers.WhitespaceSplit(),
            pre_tokenizers.Metaspace(SPACE, prepend_scheme="always"),
            pre_tokenizers.Split(Regex(rf"{SPACE}?\p{{P}}"), "isolated"),
        ]
    )


def train_sentencepiece(texts: Iterable[str], vocab_size: int, lowercase: bool) -> Tokenizer:
    """SentencePiece BPE with at most `vocab_size` pieces."""
    words = collections.Counter(itertools.chain.from_iterable(map(str.split, texts)))
    normalizer, pre_tokenizer = _normalizer(lowercase), _pre_tokenizer()
    units: collections.Counter[str] = collections.Counter()
    for word, count in words.items():
        if word.isascii() and word.isalnum() and len(word) < _MAX_UNIT_CHARACTERS:  # most are
            units[SPACE + (word.lower() if lowercase else word)] += count
            continue
        for unit, _ in pre_tokenizer.pre_tokenize_str(normalizer.normalize_str(word)):
            for start in range(0, len(unit), _MAX_UNIT_CHARACTERS):
                units[unit[start : start + _MAX_UNIT_CHARACTERS]] += count

    # Rare characters are left to the bytes, so that any script fits any vocabulary size.
    characters: collections.Counter[str] = collections.Counter()
    for unit, count in units.items():
        for character in unit:
            characters[character] += count
    alphabet = {c for c, _ in characters.most_common((vocab_size - _RESERVED) * 3 // 4)} | {SPACE}
    separators = {ord(c): "\t" for c in characters if c not in alphabet or not c.isprintable()}
    rows = (
        f"{part.replace(SPACE, ' ')}\t{count}"
        for unit, count in sorted(units.items())
        for part in unit.translate(separators).split()
    )

    model = io.BytesIO()
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder) / "units.tsv"
        table.write_text("\n".join(rows), encoding="utf-8")
        sentencepiece.SentencePieceTrainer.train(
            input=str(table),
            input_format="tsv",
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            byte_fallback=True,
            character_coverage=0.9999,
            normalization_rule_name="identity",
            add_dummy_prefix=False,  # the units carry their own spaces
            remove_extra_whitespaces=False,
            bos_id=0,
            pad_id=1,
            eos_id=2,
            unk_id=3,
            control_symbols=[SPECIAL_TOKENS["mask_token"]],
            minloglevel=2,
        )
    backend, special_tokens = convert(ModelProto.FromString(model.getvalue()))
    backend.normalizer, backend.pre_tokenizer = normalizer, pre_tokenizer
    return Tokenizer(backend, special_tokens)


def train_byte_level(texts: Iterable[str], vocab_size: int, lowercase: bool) -> Tokenizer:
    """A space is put before each text, so that a word has the same pieces wherever it stands."""
    special_tokens = {key: token for key, token in SPECIAL_TOKENS.items() if key != "unk_token"}
    backend = tokenizers.Tokenizer(models.BPE())
    backend.normalizer = _normalizer(lowercase)
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=True)
    at_boundaries = pre_tokenizers.Split(_BOUNDARY_AS_BYTE, "removed")
    backend.pre_tokenizer = pre_tokenizers.Sequence([as_bytes, at_boundaries])
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=list(dict.fromkeys(special_tokens.values())),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    backend.pre_tokenizer, backend.decoder = as_bytes, decoders.ByteLevel()
    start, end = ((token, backend.get_vocab()[token]) for token in ("<s>", "</s>"))
    backend.post_processor = processors.RobertaProcessing(end, start, trim_offsets=False)
    return Tokenizer(backend, special_tokens)


def word_level(texts: Iterable[str]) -> Tokenizer:
    """One token for each word between white space, for a language of few words."""
    words = sorted({word for text in texts for word in text.split()})
    pieces = dict.fromkeys([*SPECIAL_TOKENS.values(), *words])
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.WordLevel(vocabulary, SPECIAL_TOKENS["unk_token"]))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return Tokenizer(backend, SPECIAL_TOKENS).with_start_and_end()
