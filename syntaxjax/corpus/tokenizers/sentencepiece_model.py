"""Running any SentencePiece model on the `tokenizers` library."""

import collections
import re
import unicodedata
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers
from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors

from syntaxjax.corpus.tokenizers.huggingface import TokenizerParts
from syntaxjax.errors import UserError

SPACE = "\u2581"
#: In the order of their ids.
SPECIAL_TOKENS = {
    "bos_token": "<s>",
    "cls_token": "<s>",
    "pad_token": "<pad>",
    "eos_token": "</s>",
    "sep_token": "</s>",
    "unk_token": "<unk>",
    "mask_token": "<mask>",
}
ModelProto: Any = sentencepiece_model_pb2.ModelProto  # type: ignore[attr-defined]
_Piece = ModelProto.SentencePiece
_BARRIER = "\ufdd0"  # Unicode reserves this code point for a program's own use


def read_sentencepiece(path: Path) -> TokenizerParts:
    """The tokenizer for a BPE or unigram .model file. Missing special tokens are appended."""
    try:
        proto = ModelProto.FromString(path.read_bytes())
    except DecodeError:
        proto = ModelProto()
    trainer = proto.trainer_spec
    if not proto.pieces or trainer.model_type not in (trainer.BPE, trainer.UNIGRAM):
        raise UserError(
            f"{path} is not a SentencePiece BPE or unigram model. For a Hugging Face tokenizer, "
            "name its folder."
        )
    if trainer.treat_whitespace_as_suffix:
        raise UserError(f"{path} marks the ends of words, which is not supported.")
    backend, special_tokens = convert(proto)
    spec = proto.normalizer_spec
    steps: list[normalizers.Normalizer] = []
    if spec.precompiled_charsmap:
        steps += _character_rules(proto)
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z| (?= )"), ""))
    backend.normalizer = normalizers.Sequence(steps)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(
        SPACE,
        prepend_scheme="always" if spec.add_dummy_prefix else "never",
        split=trainer.split_by_whitespace,
    )
    backend.add_tokens([p.piece for p in proto.pieces if p.type == _Piece.USER_DEFINED])
    return TokenizerParts(backend, special_tokens)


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
    processor = sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())
    if "\xe9" in processor.normalize("e\u0301"):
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


def convert(proto: Any) -> TokenizerParts:
    """The model's pieces and special tokens, without its rules for characters and spaces."""
    trainer = proto.trainer_spec
    special_tokens = SPECIAL_TOKENS | {"unk_token": trainer.unk_piece}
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
    backend.add_special_tokens(list(dict.fromkeys(special_tokens.values())))
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>",
        pair="<s> $A </s> </s> $B </s>",
        special_tokens=[(token, backend.token_to_id(token)) for token in ("<s>", "</s>")],
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace(SPACE, " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    return TokenizerParts(backend, special_tokens)


def _merges(proto: Any) -> list[tuple[str, str]]:
    """SentencePiece joins any two neighbours that spell a piece, best score first."""
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == _Piece.NORMAL}
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
