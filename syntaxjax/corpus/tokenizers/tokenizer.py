"""One tokenizer type for everything.

Whatever its origin, a tokenizer runs on the `tokenizers` library and is stored as a Hugging Face
folder. An exported model therefore has the very ids and offsets that it was trained with.
"""

import copy
import functools
import hashlib
import json
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from syntaxjax.corpus.scripts import composed
from syntaxjax.corpus.tokenizers import huggingface
from syntaxjax.errors import UserError
from syntaxjax.storage import hub
from syntaxjax.storage.hub_settings import read_settings
from syntaxjax.storage.paths import bucket_path, downloaded, is_remote
from syntaxjax.storage.records import read_json, write_json, write_text

log = logging.getLogger(__name__)

#: For each role, transformers' names of the special tokens that can fill it, the best first.
_KEYS = {
    "start": ("cls_token", "bos_token"),
    "end": ("sep_token", "eos_token"),
    "pad": ("pad_token",),
    "mask": ("mask_token",),
    "unknown": ("unk_token",),
}
_CAUSAL_KEYS = _KEYS | {
    "start": ("bos_token", "eos_token", "cls_token"),
    "end": ("eos_token", "sep_token", "bos_token"),
}
_TOKEN_KEYS = [key for keys in _KEYS.values() for key in keys]
#: For a role whose token the tokenizer does not name, as a tokenizer.json on its own does not.
_USUAL_SPELLINGS = {
    "start": ("[CLS]", "<s>", "<|endoftext|>"),
    "end": ("[SEP]", "</s>", "<|endoftext|>"),
    "pad": ("[PAD]", "<pad>"),
    "mask": ("[MASK]", "<mask>", "<extra_id_0>"),
    "unknown": ("[UNK]", "<unk>"),
}
#: What `save` always writes to tokenizer_config.json.
_OUR_CONFIG: dict[str, str | bool] = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "clean_up_tokenization_spaces": False,
}
_OPTIONAL_KEYS = ("add_prefix_space", "model_max_length", "additional_special_tokens")
_NO_TOKEN = 2**32 - 1
_SENTINELS = [f"<extra_id_{number}>" for number in range(100)]
_TYPED_SENTINEL = re.compile(r"\s*<extra_id_([1-9]?[0-9])>")

#: The ids that come before a text, and those that come after it.
Frame = tuple[list[int], list[int]]


class TokenizerRecord(TypedDict):
    """What a run knows its tokenizer by."""

    fingerprint: str
    special_tokens: dict[str, str]  # by transformers' names
    frame: list[list[int]]  # its `own_frame`


class Tokenizer:
    """Pieces with character offsets. A special token typed in the text stays text."""

    def __init__(self, backend: tokenizers.Tokenizer, special_tokens: Mapping[str, str]) -> None:
        """`special_tokens` has transformers' keys, such as bos_token."""
        huggingface.make_deterministic(backend)
        self._special_tokens = _with_usual_spellings(backend, special_tokens)
        added = huggingface.added_tokens(backend)
        backend.add_special_tokens([t for t in self._special_tokens.values() if t not in added])
        backend.encode_special_tokens = True
        self._backend, self._encoder = backend, _unable_to_spell_specials(backend)
        # A tokenizer that puts nothing after a text is taken for a causal model's.
        self._roles = self._find_roles(causal=not self.own_frame[1])
        self.size: int = max(backend.get_vocab().values()) + 1
        self.special_ids = sorted(
            {i for i, token in backend.get_added_tokens_decoder().items() if token.special}
            | {self.special(role) for role in self._roles}
        )

    def _find_roles(self, causal: bool) -> dict[str, str]:
        """The token of each role. An encoder prefers those that the tokenizer itself adds."""
        frame = [] if causal else self._backend.encode("").tokens
        roles = {}
        for role, keys in (_CAUSAL_KEYS if causal else _KEYS).items():
            if named := [self._special_tokens[key] for key in keys if key in self._special_tokens]:
                roles[role] = next((token for token in named if token in frame), named[0])
        return roles

    def for_causal(self) -> "Tokenizer":
        """Starts from bos_token or else from eos_token, whatever it frames a text with."""
        causal = copy.copy(self)
        causal._roles = self._find_roles(causal=True)
        return causal

    @functools.cached_property
    def own_frame(self) -> Frame:
        """The ids that it puts before a text and after it, of its own accord."""
        text = self._backend.encode("", add_special_tokens=False)
        text.pad(1, pad_id=_NO_TOKEN)
        ids = self._backend.post_process(text).ids
        position = ids.index(_NO_TOKEN)
        return ids[:position], ids[position + 1 :]

    def with_frame(self, before: list[int], after: list[int]) -> "Tokenizer":
        if self.own_frame == (before, after):
            return self
        return Tokenizer(self._framing_with(before, after), self._special_tokens)

    def with_start_and_end(self) -> "Tokenizer":
        """Frames a text as masked training from scratch does."""
        return self.with_frame([self.special("start")], [self.special("end")])

    def _framing_with(self, before: list[int], after: list[int]) -> tokenizers.Tokenizer:
        """A copy that adds these ids to a text. The end token separates a pair of texts."""
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        separator = self.special("end")
        start, end = ([self.piece(token_id) for token_id in ids] for ids in (before, after))
        backend.post_processor = processors.TemplateProcessing(
            single=[*start, "$A", *end],
            pair=[*start, "$A", self.piece(separator), "$B", *end],
            special_tokens=[(self.piece(i), i) for i in {*before, *after, separator}],
        )
        return backend

    def has(self, role: str) -> bool:
        return role in self._roles

    def special(self, role: str) -> int:
        token_id = self._backend.token_to_id(self._roles[role]) if self.has(role) else None
        if token_id is None:
            raise UserError(
                f"This model needs a {role} token, and the tokenizer has none. Name its "
                f"{_CAUSAL_KEYS[role][0]} in tokenizer_config.json, or let `prepare` train one."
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

    @functools.cached_property
    def encodes_words_alone(self) -> bool:
        """Whether the pieces of printable ASCII text are those of its words, each encoded alone."""
        rules = json.loads(self._encoder.to_str())
        changes = (rules["normalizer"] or {}).get("normalizers", [{"type": "other"}])
        splits = (rules["pre_tokenizer"] or {}).get("pretokenizers", [])
        return (
            all(change["type"] in ("NFC", "Lowercase") for change in changes)
            and splits[:1] == [{"type": "WhitespaceSplit"}]
            and all(split.get("prepend_scheme") != "first" for split in splits)
            and all(token["special"] for token in rules["added_tokens"])
        )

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
        backend = self._framing_with([], [self.special("end")])
        added = huggingface.added_tokens(backend)
        backend.add_special_tokens([token for token in _SENTINELS if token not in added])
        return Tokenizer(backend, self._special_tokens | {"mask_token": _SENTINELS[0]})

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
        is_whole_characters = "\ufffd" not in self.decode([token_id])
        return is_whole_characters and [token.id for token in split] == [token_id]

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
        return _fingerprint(json.loads(self._backend.to_str()), self._backend.get_vocab())

    def has_fingerprint(self, fingerprint: str, file: Path | None) -> bool:
        """Also by its own tokenizer.json, as a newer library may write those rules otherwise."""
        if fingerprint == self.fingerprint:
            return True
        if file is None or not file.is_file():
            return False
        return fingerprint == _fingerprint(read_json(file), self._backend.get_vocab())

    @property
    def record(self) -> TokenizerRecord:
        return TokenizerRecord(
            fingerprint=self.fingerprint,
            special_tokens=self._special_tokens,
            frame=list(self.own_frame),
        )

    def encodes_like(self, other: "Tokenizer") -> bool:
        """Whether the two have one vocabulary, and split a sample of text alike.

        transformers rewrites the rules of some tokenizers, such as Flan-T5's, in another form.
        """
        if self.fingerprint == other.fingerprint:
            return True
        if self._backend.get_vocab() != other._backend.get_vocab():
            return False
        pieces = self.decode(range(0, self.size, 1 + self.size // 1000))
        words = " ".join(re.findall(r"\w+", pieces))
        text = f"{huggingface.SAMPLE_TEXT} {words} {words.upper()}"
        return huggingface.split_alike(self._encoder, other._encoder, text)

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
        backend = self._backend
        config: dict[str, str | int | list[str]] = {**self._special_tokens, **_OUR_CONFIG}
        if causal:
            backend = self._framing_with([self.special("start")] if self.frames_text else [], [])
            if "eos_token" not in config:  # BERT's has none, and generating needs one
                config |= {"bos_token": self._roles["start"], "eos_token": self._roles["end"]}
        write_text(folder / "tokenizer.json", backend.to_str(pretty=True))
        unnamed = [self.piece(token_id) for token_id in self.special_ids]
        if unnamed := [token for token in unnamed if token not in self._special_tokens.values()]:
            config["additional_special_tokens"] = unnamed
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
        with downloaded(stored) as local:
            return load_tokenizer(local)
    path = Path(name).expanduser()
    if path.is_file() and path.suffix.lower() != ".json":
        from syntaxjax.corpus.tokenizers.sentencepiece_model import read_sentencepiece

        return Tokenizer(*read_sentencepiece(path))
    if path.is_file():
        return Tokenizer(huggingface.read_backend(path), {})
    location = str(path / "tokenizer" if (path / "tokenizer").is_dir() else name)
    if saved := _saved_tokenizer(location):
        return saved
    backend, special_tokens = huggingface.read_folder(location)
    if not _with_usual_spellings(backend, special_tokens).keys() & set(_CAUSAL_KEYS["end"]):
        special_tokens = huggingface.tokens_of_model(location, backend) | special_tokens
    return Tokenizer(backend, special_tokens)


def stored_tokenizer(folder: Path, fingerprint: str) -> Tokenizer:
    """That of a dataset or a run, whose record has the `fingerprint` of the right one."""
    tokenizer = load_tokenizer(folder)
    if not tokenizer.has_fingerprint(fingerprint, folder / "tokenizer" / "tokenizer.json"):
        raise replaced_tokenizer(folder)
    return tokenizer


def replaced_tokenizer(folder: Path) -> UserError:
    return UserError(
        f"{folder / 'tokenizer'} is not the tokenizer that {folder.name} was made with, so its "
        "ids would stand for other tokens. Put the original folder back."
    )


def _fingerprint(state: Mapping[str, Any], vocabulary: Mapping[str, int]) -> str:
    """`state` is what a tokenizer.json holds."""
    rules = [state.get(key) for key in ("normalizer", "pre_tokenizer")]
    rules += [state["model"].get("merges"), sorted(vocabulary.items())]
    return hashlib.sha256(json.dumps(rules, sort_keys=True).encode()).hexdigest()


def _saved_tokenizer(location: str) -> Tokenizer | None:
    """What `Tokenizer.save` wrote is read as it is, so that it keeps its fingerprint."""
    config = read_settings(location, "tokenizer_config.json")
    named = {key: config[key] for key in _TOKEN_KEYS if isinstance(config.get(key), str)}
    other_keys = set(config) - {*named, *_OUR_CONFIG, *_OPTIONAL_KEYS}
    is_ours = _OUR_CONFIG.items() <= config.items() and other_keys == {"model_input_names"}
    file = hub.find_file(location, "tokenizer.json") if is_ours and named else None
    return Tokenizer(huggingface.read_backend(file), named) if file else None


def _unable_to_spell_specials(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """A unigram vocabulary has `</s>` among its pieces, so such text is cut after the `<`."""
    if not isinstance(backend.model, models.Unigram) or backend.pre_tokenizer is None:
        return backend
    specials = [t.content for t in backend.get_added_tokens_decoder().values() if t.special]
    cuts = "|".join(f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in specials)
    encoder = tokenizers.Tokenizer.from_str(backend.to_str())
    split = pre_tokenizers.Split(tokenizers.Regex(cuts), "merged_with_previous")
    encoder.pre_tokenizer = pre_tokenizers.Sequence([backend.pre_tokenizer, split])
    encoder.encode_special_tokens = True
    return encoder


def _with_usual_spellings(
    backend: tokenizers.Tokenizer, special_tokens: Mapping[str, str]
) -> dict[str, str]:
    """The named tokens that are in the vocabulary, and the usual one for each role left open."""
    known = backend.get_vocab()
    tokens = {key: special_tokens[key] for key in _TOKEN_KEYS if special_tokens.get(key) in known}
    for role, keys in _KEYS.items():
        usual = [token for token in _USUAL_SPELLINGS[role] if token in known]
        if role == "start" and "eos_token" in tokens:  # that starts a text, unless another is added
            usual = [token for token in usual if token in backend.encode("").tokens]
        if usual and not any(key in tokens for key in keys):
            tokens |= dict.fromkeys(keys, usual[0])
    return tokens
