"""Training a SentencePiece vocabulary, and running any SentencePiece model on `tokenizers`."""

import collections
import io
import re
import tempfile
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers
from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors

from syntaxjax.errors import UserError

_SPACE = "\u2581"
ROLES = {"start": "<s>", "pad": "<pad>", "end": "</s>", "unknown": "<unk>", "mask": "<mask>"}
_RESERVED = len(ROLES) + 256  # bytes spell whatever the pieces cannot
MIN_VOCAB_SIZE = 300
_MAX_UNIT_CHARACTERS = 200
#: In the text given to `train_bpe`, a place that no piece may span. It cannot be printed.
WORD_BOUNDARY = "\x00"
_BARRIER = "\ufdd0"  # Unicode reserves this code point for a program's own use
_ModelProto: Any = sentencepiece_model_pb2.ModelProto  # type: ignore[attr-defined]
_Piece = _ModelProto.SentencePiece

Parts = tuple[tokenizers.Tokenizer, dict[str, str]]


def trained_normalizer(lowercase: bool) -> normalizers.Normalizer:
    if lowercase:
        return normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    return normalizers.Sequence([normalizers.NFC()])


def _pre_tokenizer() -> pre_tokenizers.PreTokenizer:
    """Splits at spaces and around each punctuation mark, which parsers treat as a word."""
    return pre_tokenizers.Sequence(
        [
            pre_tokenizers.WhitespaceSplit(),
            pre_tokenizers.Metaspace(_SPACE, prepend_scheme="always"),
            pre_tokenizers.Split(Regex(rf"{_SPACE}?\p{{P}}"), "isolated"),
        ]
    )


def train_bpe(texts: Iterable[str], vocab_size: int, lowercase: bool = False) -> Any:
    """A SentencePiece BPE model of at most `vocab_size` pieces, as its protocol buffer."""
    words: collections.Counter[str] = collections.Counter()
    for text in texts:
        words.update(text.split())
    normalizer, pre_tokenizer = trained_normalizer(lowercase), _pre_tokenizer()
    units: collections.Counter[str] = collections.Counter()
    for word, count in words.items():
        for unit, _ in pre_tokenizer.pre_tokenize_str(normalizer.normalize_str(word)):
            for start in range(0, len(unit), _MAX_UNIT_CHARACTERS):
                units[unit[start : start + _MAX_UNIT_CHARACTERS]] += count

    # Rare characters are left to the bytes, so that any script fits any vocabulary size.
    characters: collections.Counter[str] = collections.Counter()
    for unit, count in units.items():
        for character in unit:
            characters[character] += count
    alphabet = {c for c, _ in characters.most_common((vocab_size - _RESERVED) * 3 // 4)} | {_SPACE}
    separators = {ord(c): "\t" for c in characters if c not in alphabet or not c.isprintable()}
    rows = (
        f"{part.replace(_SPACE, ' ')}\t{count}"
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
            control_symbols=[ROLES["mask"]],
            minloglevel=2,
        )
    proto = _ModelProto.FromString(model.getvalue())
    proto.normalizer_spec.add_dummy_prefix = True
    proto.normalizer_spec.remove_extra_whitespaces = True
    return proto


def convert_trained(proto: Any, lowercase: bool = False) -> Parts:
    """The tokenizer for a model from `train_bpe`."""
    backend, roles = _convert(proto)
    backend.normalizer = trained_normalizer(lowercase)
    backend.pre_tokenizer = _pre_tokenizer()
    return backend, roles


def read_sentencepiece(path: Path) -> Parts:
    """The tokenizer for a BPE or unigram .model file. Missing special tokens are appended."""
    try:
        proto = _ModelProto.FromString(path.read_bytes())
    except DecodeError:
        proto = _ModelProto()
    trainer = proto.trainer_spec
    if not proto.pieces or trainer.model_type not in (trainer.BPE, trainer.UNIGRAM):
        raise UserError(
            f"{path} is not a SentencePiece BPE or unigram model. For a Hugging Face tokenizer, "
            "name its folder."
        )
    if trainer.treat_whitespace_as_suffix:
        raise UserError(f"{path} marks the ends of words, which is not supported.")
    backend, roles = _convert(proto)
    spec = proto.normalizer_spec
    steps: list[normalizers.Normalizer] = []
    if spec.precompiled_charsmap:
        steps += _character_rules(proto)
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z| (?= )"), ""))
    backend.normalizer = normalizers.Sequence(steps)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(
        _SPACE,
        prepend_scheme="always" if spec.add_dummy_prefix else "never",
        split=trainer.split_by_whitespace,
    )
    backend.add_tokens([p.piece for p in proto.pieces if p.type == _Piece.USER_DEFINED])
    return backend, roles


def _character_rules(proto: Any) -> list[normalizers.Normalizer]:
    """The model's rules for characters, applied as SentencePiece applies them.

    `Precompiled` alone drops the later accents of a letter, and leaves Korean decomposed. So it
    sees one code point at a time, and NFC composes what SentencePiece would have.
    """
    remove_barriers = normalizers.Replace(_BARRIER, "")
    steps = [
        normalizers.Replace(Regex(r"(?<=[\s\S])(?=[\p{M}\x{200c}\x{200d}\n])"), _BARRIER),
        normalizers.Precompiled(proto.normalizer_spec.precompiled_charsmap),
        remove_barriers,
    ]
    own = sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())
    if "\xe9" in own.normalize("e\u0301"):
        barriers = normalizers.Replace(Regex(_before_accents_that_stay_apart()), _BARRIER)
        compose = [barriers, normalizers.NFC(), remove_barriers]
        # Some rules apply to composed letters, and others give letters that compose.
        return [*compose, *steps, *compose]
    return steps


def _before_accents_that_stay_apart() -> str:
    """A pattern. SentencePiece composes only a letter's full decomposition, in its own order."""
    letters = collections.defaultdict(list)
    for character in map(chr, range(0xAC00)):
        parts = unicodedata.normalize("NFD", character)
        if len(parts) > 1 and unicodedata.is_normalized("NFC", character):
            letters[parts[1:]].append(re.escape(parts[0]))
    composing = [
        f"(?<=[{''.join(bases)}]{accents[:-1]}){accents[-1]}" for accents, bases in letters.items()
    ]
    initial, vowel, final = "[\u1100-\u1112]", "[\u1161-\u1175]", "[\u11a8-\u11c2]"  # Korean
    composing += [f"(?<={initial}){vowel}", f"(?<={initial}{vowel}){final}"]
    return rf"(?<=[\s\S])(?=\p{{M}}|{vowel}|{final})(?!{'|'.join(composing)})"


def _convert(proto: Any) -> Parts:
    trainer = proto.trainer_spec
    roles = ROLES | {"unknown": trainer.unk_piece}
    model: models.Model
    if trainer.model_type == trainer.BPE:
        model = models.BPE(
            {piece.piece: index for index, piece in enumerate(proto.pieces)},
            _merges(proto),
            unk_token=trainer.unk_piece,
            fuse_unk=True,
            byte_fallback=trainer.byte_fallback,
        )
    else:
        # Control pieces score 0 in the file, which would let text spell them.
        lowest = min(piece.score for piece in proto.pieces)
        spellable = (_Piece.NORMAL, _Piece.USER_DEFINED)
        scores = [
            (p.piece, p.score if p.type in spellable else lowest * (len(p.piece) + 1))
            for p in proto.pieces
        ]
        model = models.Unigram(scores, trainer.unk_id, trainer.byte_fallback)
    backend = tokenizers.Tokenizer(model)
    backend.add_special_tokens(list(roles.values()))
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>",
        pair="<s> $A </s> </s> $B </s>",
        special_tokens=[(token, backend.token_to_id(token)) for token in ("<s>", "</s>")],
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace(_SPACE, " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    return backend, roles


def _merges(proto: Any) -> list[tuple[str, str]]:
    """SentencePiece joins any two neighbours that spell a piece, best score first."""
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == _Piece.NORMAL}
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
