"""A Hugging Face tokenizer, as transformers' `AutoTokenizer` loads it.

transformers 5 builds a tokenizer anew from its class, and so drops any rule of tokenizer.json that
the class lacks. The model was trained with those rules, so the file is then used as it is.
"""

import json
import logging
import re
import textwrap
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import models, normalizers

from syntaxjax.errors import UserError
from syntaxjax.storage import hub
from syntaxjax.storage.hub_settings import read_settings
from syntaxjax.storage.records import read_json

log = logging.getLogger(__name__)

#: Tells most rules for case, accents, digits, punctuation and other scripts apart.
SAMPLE_TEXT = "The baker's  12345 Caf\xe9s (cafe\u0301s?) \ufb01t, e.g. \u5c0f\u732b \u041c\u0438."
_SENTENCEPIECE_FILES = ("spiece.model", "sentencepiece.bpe.model", "spm.model", "tokenizer.model")
_FILES = ["config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json"]
_LEAST_CAPITALISED_SHARE = 0.01  # of a cased vocabulary
_USE_ANOTHER = "Use a model that has a tokenizer.json, or let `prepare` train a tokenizer."


class TokenizerParts(NamedTuple):
    backend: tokenizers.Tokenizer
    special_tokens: dict[str, str]  # by transformers' names, such as bos_token


def read_backend(path: Path) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{path} is not a tokenizer file: {error}.") from None


def read_folder(location: str) -> TokenizerParts:
    """The tokenizer of a folder or of a model on the hub."""
    config = read_settings(location, "tokenizer_config.json")
    keys = "tokenizer_class", "model_type", "vocab_size"
    model_config = read_settings(location, "config.json", only=keys)
    file = hub.find_file(location, "tokenizer.json")
    written = read_backend(file) if file else None
    has_class = "tokenizer_class" in config or {"tokenizer_class", "model_type"} & set(model_config)
    options = {} if file else _options_for_older_files(location, bool(has_class))
    hub.fetch_files(location, _FILES)
    parts = _load(location, options, has_file=bool(file), plain="auto_map" in config)
    if written and not _keeps_the_rules(parts.backend, written):
        log.info(
            "The tokenizer class of %s lacks some rules of its tokenizer.json, so that file is "
            "used as it is. transformers 5 splits some text otherwise.",
            location,
        )
        parts = _load(location, options, has_file=True, plain=True)
    backend = parts.backend

    _check_vocabulary(location, parts, options.get("vocab"))
    declared = config.get("added_tokens_decoder") or {}
    stated_ids = {token["content"]: int(number) for number, token in declared.items()}
    if not stated_ids and not file:
        stated_ids = hub.read_optional_json(location, "added_tokens.json")
    for token, stated_id in stated_ids.items():
        is_in_file = written is not None and written.token_to_id(token) is not None
        # transformers appends added tokens, whatever ids the files state.
        if not is_in_file and (token_id := backend.token_to_id(token)) != stated_id:
            raise UserError(
                f"{location} gives the added token {token!r} the id {stated_id}, but its place is "
                f"{token_id}. Number the added tokens from the end of the vocabulary."
            )
    if "do_lower_case" not in config:
        _keep_capitals(location, backend, written)
    return _within_model(location, parts, model_config.get("vocab_size"))


def tokens_of_model(location: str, backend: tokenizers.Tokenizer) -> dict[str, str]:
    """The bos_token and the eos_token whose ids config.json gives. Of several, the first."""
    ids = read_settings(location, "config.json", only=("bos_token_id", "eos_token_id"))
    pieces = {number: piece for piece, number in backend.get_vocab().items()}
    tokens = {}
    for key, value in ids.items():
        number = value[0] if value and isinstance(value, list) else value
        if isinstance(number, int) and number in pieces:
            tokens[key.removesuffix("_id")] = pieces[number]
    return tokens


def _keeps_the_rules(built: tokenizers.Tokenizer, written: tokenizers.Tokenizer) -> bool:
    """Whether the two differ only by tokenizer_config.json's settings, which overrule the file.

    Those are the space before a text, and BERT's for case, accents and Chinese characters.
    """
    if all(isinstance(t.normalizer, normalizers.BertNormalizer) for t in (built, written)):
        written = tokenizers.Tokenizer.from_str(written.to_str())
        written.normalizer = built.normalizer
    return split_alike(built, written, " " + SAMPLE_TEXT)


def _options_for_older_files(location: str, has_class: bool) -> dict[str, Any]:
    """Without a tokenizer.json, `AutoTokenizer` needs a class, and trusts that the files fit."""
    if file := hub.find_file(location, "vocab.txt"):
        # transformers would take a byte-order mark for a part of the first piece.
        pieces = file.read_text("utf-8-sig", errors="replace").removesuffix("\n").split("\n")
        if re.fullmatch(r"\S+ \d+", pieces[0]):
            raise UserError(
                f"{file} lists pieces with counts, for fastBPE as in PhoBERT, and is not a "
                f"WordPiece vocabulary. {_USE_ANOTHER}"
            )
        vocab = {piece.rstrip(): number for number, piece in enumerate(pieces)}
        return {"vocab": vocab} if has_class else {"vocab": vocab, "tokenizer_type": "bert"}
    if (file := hub.find_file(location, "vocab.json")) and hub.find_file(location, "merges.txt"):
        if has_class:
            return {}
        vocab = read_json(file)
        if "\u0120" not in vocab:  # the byte of a space
            raise UserError(f"{file} is not byte-level BPE, as GPT-2's is. {_USE_ANOTHER}")
        return {"tokenizer_type": "roberta" if {"<s>", "</s>"} <= set(vocab) else "gpt2"}
    if has_class and any(hub.find_file(location, name) for name in _SENTENCEPIECE_FILES):
        return {}
    raise UserError(
        f"{location} has no tokenizer: no tokenizer.json, vocab.txt, or vocab.json with "
        "merges.txt. For SentencePiece, name the .model file itself."
    )


def _check_vocabulary(
    location: str, parts: TokenizerParts, wordpieces: dict[str, int] | None
) -> None:
    """transformers makes up what it does not find: special tokens, or the whole vocabulary."""
    if not set(parts.backend.get_vocab()) - added_tokens(parts.backend) - {"\u2581"}:
        raise UserError(
            f"{location} lacks the files of its tokenizer's class. Name the right "
            '"tokenizer_class" in tokenizer_config.json.'
        )
    for key in ("unk_token", "cls_token", "sep_token"):
        token = parts.special_tokens.get(key)
        if wordpieces and token and token not in wordpieces:
            raise UserError(
                f"The vocab.txt of {location} lacks {token}. Name its {key} in "
                "tokenizer_config.json."
            )


def _keep_capitals(
    location: str, backend: tokenizers.Tokenizer, written: tokenizers.Tokenizer | None
) -> None:
    """BERT's class folds case unless it is told not to, even if its vocabulary is cased."""
    normalizer = backend.normalizer
    if not (isinstance(normalizer, normalizers.BertNormalizer) and normalizer.lowercase):
        return
    if written:
        in_file = written.normalizer
        is_cased = isinstance(in_file, normalizers.BertNormalizer) and not in_file.lowercase
    else:
        pieces = [piece for piece in backend.get_vocab() if not re.fullmatch(r"\[.+\]|<.+>", piece)]
        capitalised = sum(piece != piece.lower() for piece in pieces)
        is_cased = capitalised > _LEAST_CAPITALISED_SHARE * len(pieces)
    if is_cased:
        normalizer.lowercase = False
        log.warning(
            "The tokenizer in %s is cased, so capitals are kept, where transformers would fold "
            'them. To settle it, set "do_lower_case" in tokenizer_config.json.',
            location,
        )


def added_tokens(backend: tokenizers.Tokenizer) -> set[str]:
    return {token.content for token in backend.get_added_tokens_decoder().values()}


def make_deterministic(backend: tokenizers.Tokenizer) -> None:
    """Turns off what a tokenizer may have been saved with: padding, truncation and dropout."""
    backend.no_padding()
    backend.no_truncation()
    if isinstance(backend.model, models.BPE):  # a unigram model's sampling is never saved
        backend.model.dropout = None


def split_alike(first: tokenizers.Tokenizer, second: tokenizers.Tokenizer, text: str) -> bool:
    ids = []
    for backend in (first, second):
        make_deterministic(backend)
        try:
            ids.append(backend.encode(text, add_special_tokens=False).ids)
        except Exception:  # a vocabulary that has no unknown token cannot spell every text
            ids.append([])
    return ids[0] == ids[1]


def _within_model(location: str, parts: TokenizerParts, vocab_size: int | None) -> TokenizerParts:
    """Drops special tokens that were added without resizing the model, as a pad token often is."""
    backend, special_tokens = parts
    if vocab_size is None:
        return parts
    beyond = {token for token, number in backend.get_vocab().items() if number >= vocab_size}
    unused = {t.content for t in backend.get_added_tokens_decoder().values() if t.special}
    unused -= {special_tokens.get("mask_token"), *backend.encode("").tokens}
    if not beyond or not beyond <= unused:
        return parts
    log.info("The model of %s has no embedding for %s.", location, ", ".join(sorted(beyond)))
    state = json.loads(backend.to_str())
    state["added_tokens"] = [t for t in state["added_tokens"] if t["content"] not in beyond]
    kept = {key: token for key, token in special_tokens.items() if token not in beyond}
    return TokenizerParts(tokenizers.Tokenizer.from_str(json.dumps(state)), kept)


def _load(location: str, options: dict[str, Any], has_file: bool, plain: bool) -> TokenizerParts:
    """`plain` takes tokenizer.json as it is, whatever class the folder names."""
    logging.getLogger("transformers").addFilter(_is_not_about_pytorch)
    from transformers import AutoTokenizer, TokenizersBackend

    name, revision = hub.name_and_revision(location)
    options = options | {"revision": revision, "local_files_only": True, "trust_remote_code": False}
    try:
        try:
            tokenizer = None if plain else AutoTokenizer.from_pretrained(name, **options)
        except ImportError:  # its class needs a package such as MeCab
            tokenizer = None
        if has_file and not isinstance(tokenizer, TokenizersBackend):
            tokenizer = TokenizersBackend.from_pretrained(name, **options)
    except Exception as error:  # transformers raises many types
        cause = textwrap.shorten(f"{type(error).__name__}: {error}", 200)
        raise UserError(f"transformers cannot load the tokenizer of {location} ({cause})") from None
    if not isinstance(tokenizer, TokenizersBackend):
        owner = "its own class" if tokenizer is None else type(tokenizer).__name__
        raise UserError(f"The tokenizer of {location} needs the code of {owner}. {_USE_ANOTHER}")
    special_tokens = {key: str(token) for key, token in tokenizer.special_tokens_map.items()}
    # Through JSON, so that it is what a saved tokenizer.json gives.
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    return TokenizerParts(backend, special_tokens)


def _is_not_about_pytorch(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith("PyTorch was not found")
