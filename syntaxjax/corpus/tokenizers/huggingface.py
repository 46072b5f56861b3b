"""A Hugging Face tokenizer's files, put together as transformers puts them together."""

import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, implementations, processors

from syntaxjax.errors import UserError
from syntaxjax.storage import hub
from syntaxjax.storage.records import read_json

log = logging.getLogger(__name__)

Config = Mapping[str, Any]

#: These take tokenizer.json as it is. Other classes put tokenizer_config.json's settings first.
_PLAIN_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
#: These split text with Python code, which their files do not describe.
_CLASSES_WITH_CODE = ("BertJapanese", "Bertweet", "Phobert", "RoFormer", "Esm")
#: The keys of tokenizer_config.json, and their names in a BertNormalizer.
_BERT_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_BERT_TOKENS = {
    f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "cls", "pad", "mask")
}
_LEAST_CAPITALISED_SHARE = 0.01  # of a cased vocabulary
_USE_ANOTHER = "Use a model that has a tokenizer.json, or let `prepare` train a tokenizer."


def read_folder(location: str) -> tuple[tokenizers.Tokenizer, Config]:
    """The tokenizer of a folder or of a model on the hub, and its settings."""
    is_local = Path(location).is_dir()
    config = _optional_json(location, "tokenizer_config.json")
    if is_local:
        config = _optional_json(location, "special_tokens_map.json") | config
    if file := hub.find_file(location, "tokenizer.json"):
        backend = _with_settings(read_backend(file), config, location)
    elif str(config.get("tokenizer_class")).startswith(_CLASSES_WITH_CODE):
        raise UserError(f"{location} needs the code of {config['tokenizer_class']}. {_USE_ANOTHER}")
    elif vocabulary := hub.find_file(location, "vocab.txt"):
        backend = _wordpiece(vocabulary, config)
    else:
        backend = _byte_level_bpe(location, config)
    added = config.get("added_tokens_decoder")
    if added is None and (is_local or not file):
        listed = _optional_json(location, "added_tokens.json")
        added = {number: {"content": token} for token, number in listed.items()}
    _add_tokens(backend, added or {}, config, location)
    return backend, config


def read_backend(path: Path) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{path} is not a tokenizer file: {error}.") from None


def spelling_of(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def _optional_json(location: str, name: str) -> dict[str, Any]:
    file = hub.find_file(location, name)
    return read_json(file) if file else {}


def _with_settings(
    backend: tokenizers.Tokenizer, config: Config, location: str
) -> tokenizers.Tokenizer:
    """The tokenizer of tokenizer.json, with the settings that tokenizer_config.json overrides."""
    state = json.loads(backend.to_str())
    normalizer = state["normalizer"] or {}
    changed = ["add_prefix_space"] if _set_prefix_space(state, config) else []
    if normalizer.get("type") == "BertNormalizer":
        for key, field in _BERT_SETTINGS.items():
            if key in config and config[key] != normalizer[field]:
                normalizer[field] = config[key]
                changed.append(key)
        is_settled = "do_lower_case" in config or config.get("tokenizer_class") in _PLAIN_CLASSES
        if not normalizer["lowercase"] and not is_settled:
            _warn_of_kept_case(location)
    if not changed:
        return backend
    name = _class_name(config, location)
    if not name and not config.keys() & changed:  # a tokenizer.json on its own
        return backend
    config_decides = name not in _PLAIN_CLASSES and "t5" not in name.lower()
    log.warning(
        "In %s, tokenizer_config.json and tokenizer.json disagree on %s. As in transformers 5, "
        "%s decides.",
        location,
        " and ".join(changed),
        "tokenizer_config.json" if config_decides else "tokenizer.json",
    )
    return tokenizers.Tokenizer.from_str(json.dumps(state)) if config_decides else backend


def _set_prefix_space(state: dict[str, Any], config: Config) -> bool:
    """Applies `add_prefix_space` to the contents of tokenizer.json. True if that changes them."""
    normalizer, pre_tokenizer = state["normalizer"] or {}, state["pre_tokenizer"] or {}
    wanted = config.get("add_prefix_space")
    if pre_tokenizer.get("type") == "ByteLevel":
        if wanted is None and config.get("tokenizer_class") in _PLAIN_CLASSES:
            return False
        wanted = bool(wanted)  # GPT-2's and RoBERTa's classes add none unless they are told to
        if pre_tokenizer["add_prefix_space"] == wanted:
            return False
        for part in (pre_tokenizer, state["post_processor"] or {}):
            if "add_prefix_space" in part:
                part["add_prefix_space"] = wanted
        return True
    if wanted is None:
        return False
    before = json.dumps([normalizer, pre_tokenizer])
    for part in pre_tokenizer.get("pretokenizers", [pre_tokenizer]):
        if part.get("type") == "Metaspace" and wanted != (part["prepend_scheme"] != "never"):
            part["prepend_scheme"] = "always" if wanted else "never"
    if not wanted and "normalizers" in normalizer:
        normalizer["normalizers"] = [n for n in normalizer["normalizers"] if n["type"] != "Prepend"]
    return json.dumps([normalizer, pre_tokenizer]) != before


def _class_name(config: Config, location: str) -> str:
    """The tokenizer's class, or else the type of model from which transformers would choose it."""
    if name := config.get("tokenizer_class"):
        return name
    model = _optional_json(location, "config.json")
    return model.get("tokenizer_class") or model.get("model_type") or ""


def _warn_of_kept_case(location: str | Path) -> None:
    log.warning(
        "The tokenizer in %s is cased, so capitals are kept, where transformers would fold them. "
        'To settle it, set "do_lower_case" in tokenizer_config.json.',
        location,
    )


def _wordpiece(file: Path, config: Config) -> tokenizers.Tokenizer:
    pieces = file.read_text(encoding="utf-8-sig", errors="replace").split("\n")
    if re.fullmatch(r"\S+ \d+", pieces[0]):
        raise UserError(
            f"{file} lists pieces with counts, for fastBPE as in PhoBERT, and is not a WordPiece "
            f"vocabulary. {_USE_ANOTHER}"
        )
    special: dict[str, Any] = {
        key: spelling_of(config.get(key) or usual) for key, usual in _BERT_TOKENS.items()
    }
    vocabulary = {piece.rstrip(): number for number, piece in enumerate(pieces)}
    if not pieces[-1]:  # what follows the last line's end
        del vocabulary[""]
    for key in ("unk_token", "cls_token", "sep_token"):
        if special[key] not in vocabulary:
            raise UserError(
                f"{file} lacks {special[key]}. Name its {key} in tokenizer_config.json."
            )
    lowercase = config.get("do_lower_case")
    if lowercase is None:
        ordinary = [piece for piece in vocabulary if not re.fullmatch(r"\[.+\]|<.+>", piece)]
        capitalised = sum(piece != piece.lower() for piece in ordinary)
        lowercase = capitalised <= _LEAST_CAPITALISED_SHARE * len(ordinary)
        if not lowercase:
            _warn_of_kept_case(file.parent)
    wordpiece = implementations.BertWordPieceTokenizer(
        vocabulary,
        lowercase=lowercase,
        strip_accents=config.get("strip_accents"),
        handle_chinese_chars=config.get("tokenize_chinese_chars", True),
        **special,
    )
    return tokenizers.Tokenizer.from_str(wordpiece.to_str())


def _byte_level_bpe(location: str, config: Config) -> tokenizers.Tokenizer:
    vocabulary, merges = (hub.find_file(location, file) for file in ("vocab.json", "merges.txt"))
    if not (vocabulary and merges):
        raise UserError(
            f"{location} has no tokenizer: no tokenizer.json, vocab.txt, or vocab.json with "
            "merges.txt. For SentencePiece, name the .model file itself."
        )
    if "\u0120" not in read_json(vocabulary):  # the byte of a space
        raise UserError(f"{vocabulary} is not byte-level BPE, as GPT-2's is. {_USE_ANOTHER}")
    prefix_space = bool(config.get("add_prefix_space"))
    bpe = implementations.ByteLevelBPETokenizer(str(vocabulary), str(merges), prefix_space)
    backend = tokenizers.Tokenizer.from_str(bpe.to_str())
    start, end = backend.token_to_id("<s>"), backend.token_to_id("</s>")
    if start is not None and end is not None:
        backend.post_processor = processors.RobertaProcessing(
            ("</s>", end), ("<s>", start), add_prefix_space=prefix_space
        )
    return backend


def _add_tokens(
    backend: tokenizers.Tokenizer, added: Mapping[Any, Config], config: Config, location: str
) -> None:
    """`added` has each token's settings under its id."""
    named = [token for key, token in config.items() if key.endswith("_token")]
    named += config.get("additional_special_tokens") or []
    named += list(config.get("extra_special_tokens") or [])
    special = {spelling_of(token) for token in named if isinstance(token, str | dict)}
    present = {token.content for token in backend.get_added_tokens_decoder().values()}
    for number in sorted(added, key=int):
        content = added[number]["content"]
        if content in present:
            continue
        flags = {"special": content in special, "normalized": content not in special}
        for flag in added[number].keys() & {*flags, "lstrip", "rstrip", "single_word"}:
            flags[flag] = added[number][flag]
        backend.add_tokens([AddedToken(content, **flags)])
        if (found := backend.token_to_id(content)) != int(number):
            raise UserError(
                f"{location} gives the added token {content!r} the id {number}, but its place is "
                f"{found}. Number the added tokens from the end of the vocabulary."
            )
