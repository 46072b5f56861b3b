"""Datasets that TensorFlow Datasets has built, read without TensorFlow."""

import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from syntaxjax.errors import UserError
from syntaxjax.storage.paths import location

PREFIX = "tfds:"
_TREE_FIELDS = ("tokens", "lemmas", "upos", "head", "deprel")


def is_tfds(name: object) -> bool:
    return str(name).startswith(PREFIX)


def _root() -> Path:
    return location(os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets"))


def _versions(dataset: str, pattern: str = "") -> list[Path]:
    built = (_root() / dataset).glob(f"{pattern}*.*.*/dataset_info.json")
    return [file.parent for file in built if file.parent.name.replace(".", "").isdecimal()]


def each_config(name: str) -> list[str]:
    """`tfds:blimp` -> the name of each config that is built."""
    dataset, at, split = name.removeprefix(PREFIX).partition("@")
    configs = sorted({folder.parent.name for folder in _versions(dataset, "*/")})
    return [f"{PREFIX}{dataset}/{config}{at}{split}" for config in configs] or [name]


def _build_commands(dataset: str) -> str:
    """Most builders need TensorFlow. `tfds build` would need Apache Beam as well."""
    builder = f'tfds.builder({json.dumps(dataset)}, file_format="array_record")'
    program = f"import tensorflow_datasets as tfds; {builder}.download_and_prepare()"
    return (
        "  python -m pip install tensorflow tensorflow-datasets importlib_resources conllu\n"
        f"  python -c {shlex.quote(program)}"
    )


def read_examples(name: str, default_split: str = "train") -> Iterator[dict[str, Any]]:
    """The examples of `tfds:NAME[/CONFIG][@SPLIT]`, with text decoded and classes by name.

    The dataset is opened from its own metadata in `TFDS_DATA_DIR`. That needs neither the
    network nor the builder's code, which for several datasets fails to import lazily.
    """
    import tensorflow_datasets as tfds

    named, *others = each_config(name)
    if others:
        raise UserError(f"{name} has {len(others) + 1} configs. Name one, such as {named}.")
    dataset, _, split = named.removeprefix(PREFIX).partition("@")
    if not (versions := _versions(dataset)):
        raise UserError(
            f"{name} is not built in {_root()}. Set TFDS_DATA_DIR, or build it:\n"
            + _build_commands(dataset)
        )
    builder = tfds.builder_from_directory(max(versions, key=lambda v: tfds.core.Version(v.name)))
    try:
        source = builder.as_data_source(split=split or default_split)
    except (ValueError, NotImplementedError) as error:
        raise UserError(f"{name} cannot be read: {str(error).strip().splitlines()[0]}") from None

    def plain(feature: Any, value: Any) -> Any:
        if isinstance(feature, tfds.features.Sequence) and not isinstance(value, dict):
            return [plain(feature.feature, item) for item in value]
        if isinstance(feature, tfds.features.ClassLabel):
            return feature.names[value] if value >= 0 else ""
        return value.decode() if isinstance(value, bytes) else value

    for index in range(len(source)):
        example = source[index]
        yield {key.lower(): plain(builder.info.features[key], example[key]) for key in example}


def is_tree(example: Mapping[str, object]) -> bool:
    return all(field in example for field in _TREE_FIELDS)


def conllu_lines(example: Mapping[str, Any]) -> list[str]:
    """An example of `universal_dependencies`, as the lines of CoNLL-U that it came from.

    TFDS keeps the lines of multi-word tokens and empty nodes, and drops every line's ID.
    """
    absent = ["None"] * len(example["tokens"])
    columns = [example.get(field, absent) for field in (*_TREE_FIELDS, "xpos", "feats")]
    rows = list(zip(*columns, strict=True))
    if any(row[3] != "None" for row in rows):
        rows = [row for row in rows if row[3] != "None" or _is_multiword(row)]  # no empty nodes
    forms = ["".join(row[0].split()) for row in rows]
    written = example.get("text", "").split()
    lines, text = [f"# text = {' '.join(written)}"], "".join(written)
    number = covered = 0
    for index, row in enumerate(rows):
        form, lemma, tag, head, relation, fine_tag, features = row
        if number >= covered:
            text = text.removeprefix(forms[index])
        if _is_multiword(row):
            covered = number + _words_spanned(forms[index], forms[index + 1 :], text)
            name = f"{number + 1}-{covered}"
        else:
            number += 1
            name = str(number)
        head, fine_tag = ("_" if cell == "None" else cell for cell in (head, fine_tag))
        cells = name, form, lemma, tag, fine_tag, _features(features), head, relation, "_", "_"
        lines.append("\t".join(cells))
    return lines


def _features(printed: str) -> str:
    """TFDS stores `Number=Sing` as Python prints it: `{'Number': 'Sing'}`."""
    pairs = re.findall(r"'([^']+)': '([^']+)'", printed)
    return "|".join(f"{name}={value}" for name, value in pairs) or "_"


def _is_multiword(row: Sequence[str]) -> bool:
    return tuple(row[1:4]) == ("_", "_", "None")


def _words_spanned(token: str, later: Sequence[str], text_after: str) -> int:
    """As many as spell the token, or else the fewest after which the text goes on as written."""
    counts = range(2, len(later) + 1)
    spelling = (n for n in counts if "".join(later[:n]) == token)
    going_on = (n for n in counts if text_after.startswith("".join(later[n : n + 1]) or "\0"))
    return next(spelling, None) or next(going_on, 2 if text_after else len(later))
