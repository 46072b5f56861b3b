"""One tokenizer type for everything.

Whatever its origin, a tokenizer runs on the `tokenizers` library and is stored as a Hugging Face
folder. An exported model therefore has the very ids and offsets that it was trained with.
"""

import functools
import hashlib
import json
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from syntaxjax.corpus.scripts import composed
from syntaxjax.corpus.tokenizers import huggingface
from syntaxjax.errors import UserError
from syntaxjax.storage.buckets import bucket_path, downloaded, is_remote
from syntaxjax.storage.records import write_json

log = logging.getLogger(__name__)

# For each role: its keys in tokenizer_config.json, and the usual spellings if none is set.
_ROLES = {
    "start": (("cls_token", "bos_token"), ("[CLS]", "<s>", "<|endoftext|>")),
    "end": (("sep_token", "eos_token"), ("[SEP]", "</s>", "<|endoftext|>")),
    "pad": (("pad_token",), ("[PAD]", "<pad>")),
    "mask": (("mask_token",), ("[MASK]", "<mask>", "<extra_id_0>")),
    "unknown": (("unk_token",), ("[UNK]", "<unk>")),
}
_SENTINELS = [f"<extra_id_{number}>" for number in range(100)]
_TYPED_SENTINEL = re.compile(r"\s*<extra_id_([1-9]?[0-9])>")


class Tokenizer:
    """Pieces with character offsets. A special token typed in the text stays text."""

    def __init__(self, backend: tokenizers.Tokenizer, roles: Mapping[str, str]) -> None:
        """`roles` spells those of start, end, pad, mask and unknown that the tokenizer has."""
        backend.no_padding()
        backend.no_truncation()
        backend.add_special_tokens([t for t in roles.values() if t not in _added_tokens(backend)])
        backend.encode_special_tokens = True
        self._backend, self._encoder = backend, _unable_to_spell_specials(backend)
        self._roles = dict(roles)
        self.size: int = max(backend.get_vocab().values()) + 1
        self.special_ids = sorted(
            {i for i, token in backend.get_added_tokens_decoder().items() if token.special}
            | {self.special(role) for role in roles}
        )

    def has(self, role: str) -> bool:
        return role in self._roles

    def special(self, role: str) -> int:
        token_id = self._backend.token_to_id(self._roles[role]) if self.has(role) else None
        if token_id is None:
            raise UserError(
                f"This model needs a {role} token, and the tokenizer has none. Prepare the "
                "dataset with another --tokenizer, or let `prepare` train one."
            )
        return token_id

    @property
    def frames_text(self) -> bool:
        """Whether it adds special tokens of its own accord, as GPT-2's does not."""
        return self._backend.num_special_tokens_to_add(False) > 0

    @property
    def unknown_id(self) -> int:
        """-1 if any text can be spelled."""
        return self.special("unknown") if self.has("unknown") else -1

    @property
    def padding_id(self) -> int:
        return self.special("pad" if self.has("pad") else "end")

    def encode(self, texts: Sequence[str]) -> list[tokenizers.Encoding]:
        """Encodings without special tokens."""
        return self._encoder.encode_batch(list(texts), add_special_tokens=False)

    def encode_word(self, word: str) -> list[int]:
        """Its pieces after a space."""
        return self._encoder.encode(" " + word, add_special_tokens=False).ids

    def encode_with_sentinels(self, text: str) -> list[int]:
        """For T5's prompts, in which a typed `<extra_id_N>` is that sentinel."""
        parts = _TYPED_SENTINEL.split(text)
        ids = []
        for encoding, number in zip(self.encode(parts[::2]), [*parts[1::2], ""], strict=True):
            ids += encoding.ids + ([self.sentinels[int(number)]] if number else [])
        return ids

    @functools.cached_property
    def sentinels(self) -> list[int]:
        """The ids of `<extra_id_0>` to `<extra_id_99>`."""
        ids = [self._backend.token_to_id(token) for token in _SENTINELS]
        if None in ids:
            raise UserError("The model's tokenizer lacks T5's 100 sentinels, <extra_id_N>.")
        return [token_id for token_id in ids if token_id is not None]

    def for_t5(self) -> "Tokenizer":
        """With T5's sentinels, the first of which is the mask, and with an end token alone."""
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.add_special_tokens([t for t in _SENTINELS if t not in _added_tokens(backend)])
        end_id, end = self.special("end"), self._roles["end"]
        backend.post_processor = processors.TemplateProcessing(
            single=["$A", end], pair=["$A", end, "$B", end], special_tokens=[(end, end_id)]
        )
        return Tokenizer(backend, self._roles | {"mask": _SENTINELS[0]})

    def encode_framed(self, texts: Sequence[str | tuple[str, str]]) -> list[tokenizers.Encoding]:
        """Sentences or pairs, with the special tokens and token types that an encoder expects."""
        return self._encoder.encode_batch(list(texts))

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=False)

    def piece(self, token_id: int) -> str:
        return self._backend.id_to_token(token_id) or ""

    def is_reachable(self, token_id: int) -> bool:
        """Whether the piece is whole characters, and is what its own spelling is split into."""
        split = self._backend.model.tokenize(self.piece(token_id))
        return [token.id for token in split] == [token_id] and "\ufffd" not in self.decode(
            [token_id]
        )

    @functools.cached_property
    def word_start_ids(self) -> list[int]:
        """The pieces that begin with a space. WordPiece has none."""
        space = "\u0120" if isinstance(self._backend.decoder, decoders.ByteLevel) else "\u2581"
        return sorted(i for piece, i in self._backend.get_vocab().items() if piece[:1] == space)

    @property
    def never_used_ids(self) -> list[int]:
        """Reserved slots, and the bytes that UTF-8 never uses."""
        impossible = (0xC0, 0xC1, *range(0xF5, 0x100))
        pieces = {f"<0x{byte:02X}>" for byte in impossible}
        if isinstance(self._backend.decoder, decoders.ByteLevel):
            pieces |= set(map(chr, impossible))
        vocabulary = self._backend.get_vocab()
        return sorted(
            i for p, i in vocabulary.items() if p in pieces or re.fullmatch(r"\[unused\d+\]", p)
        )

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers that turn text into the same ids by the same rules."""
        state = json.loads(self._backend.to_str())
        rules = [state[key] for key in ("normalizer", "pre_tokenizer")]
        rules += [state["model"].get("merges"), sorted(self._backend.get_vocab().items())]
        return hashlib.sha256(json.dumps(rules, sort_keys=True).encode()).hexdigest()

    def has_pieces_of(self, other: "Tokenizer") -> bool:
        """Whether the two have one vocabulary, whatever their rules and added tokens."""
        ours, theirs = (each._backend.get_vocab(with_added_tokens=False) for each in (self, other))
        return ours == theirs

    def warn_if_not_composing(self, decomposed_text: str) -> None:
        as_written, as_composed = self.encode([decomposed_text, composed(decomposed_text)[0]])
        if as_written.ids != as_composed.ids:
            log.warning(
                "The text has decomposed characters (NFD), for which this tokenizer gives other "
                "pieces than for the usual composed ones. Unless the model was trained on such "
                "text, convert it to NFC."
            )

    def save(self, folder: Path, causal: bool = False, max_length: int | None = None) -> None:
        """Writes what `AutoTokenizer` loads. A causal model's text must not get an end token."""
        folder.mkdir(parents=True, exist_ok=True)
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        if causal:
            start = [self._roles["start"]] if self.frames_text else []
            backend.post_processor = processors.TemplateProcessing(
                single=[*start, "$A"],
                pair=[*start, "$A", self._roles["end"], "$B"],
                special_tokens=list({(self._roles[r], self.special(r)) for r in ("start", "end")}),
            )
        backend.save(str(folder / "tokenizer.json"))
        config: dict[str, Any] = {
            key: token for role, token in self._roles.items() for key in _ROLES[role][0]
        }
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        config["clean_up_tokenization_spaces"] = False
        if isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel):
            # Without this key, transformers 4 drops the space.
            config["add_prefix_space"] = backend.pre_tokenizer.add_prefix_space
        typed = not causal and any(backend.encode("a", "b").type_ids)
        types = ["token_type_ids"] if typed else []
        config["model_input_names"] = ["input_ids", *types, "attention_mask"]
        if max_length:
            config["model_max_length"] = max_length
        write_json(folder / "tokenizer_config.json", config)


def load_tokenizer(name: str | Path) -> Tokenizer:
    """From a dataset or run folder, a Hugging Face name or folder, or a SentencePiece model."""
    if is_remote(name):
        if not (stored := bucket_path(str(name)) / "tokenizer").exists():
            raise UserError(f"{name} is not a dataset or a run, so it has no tokenizer.")
        with downloaded(stored) as copy:
            return load_tokenizer(copy)
    path = Path(name).expanduser()
    if path.is_file() and path.suffix.lower() != ".json":
        from syntaxjax.corpus.tokenizers.sentencepiece_model import read_sentencepiece

        return Tokenizer(*read_sentencepiece(path))
    if path.is_file():
        backend = huggingface.read_backend(path)
        return Tokenizer(backend, _find_roles(backend, {}))
    location = str(path / "tokenizer" if (path / "tokenizer").is_dir() else name)
    backend, config = huggingface.read_folder(location)
    return Tokenizer(backend, _find_roles(backend, config))


def _unable_to_spell_specials(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """A unigram vocabulary has `</s>` among its pieces, so such text is cut after the `<`."""
    if not isinstance(backend.model, models.Unigram) or backend.pre_tokenizer is None:
        return backend
    specials = [t.content for t in backend.get_added_tokens_decoder().values() if t.special]
    cuts = "|".join(f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in specials)
    copy = tokenizers.Tokenizer.from_str(backend.to_str())
    split = pre_tokenizers.Split(tokenizers.Regex(cuts), "merged_with_previous")
    copy.pre_tokenizer = pre_tokenizers.Sequence([backend.pre_tokenizer, split])
    copy.encode_special_tokens = True
    return copy


def _added_tokens(backend: tokenizers.Tokenizer) -> set[str]:
    return {token.content for token in backend.get_added_tokens_decoder().values()}


def _find_roles(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> dict[str, str]:
    roles = {}
    for role, (keys, usual) in _ROLES.items():
        spellings = [huggingface.spelling_of(config[key]) for key in keys if config.get(key)]
        for spelling in (*spellings, *usual):
            if backend.token_to_id(spelling) is not None:
                roles[role] = spelling
                break
    return roles
