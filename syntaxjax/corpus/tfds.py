"""Datasets that TensorFlow Datasets has built, read without TensorFlow."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from syntaxjax.errors import UserError

PREFIX = "tfds:"


def is_tfds(name: object) -> bool:
    return str(name).startswith(PREFIX)


def read_records(name: str, default_split: str = "train") -> Iterator[dict[str, Any]]:
    """The examples of `tfds:NAME[/CONFIG][@SPLIT]`, with text decoded and classes by name.

    The dataset is opened from its own metadata in `TFDS_DATA_DIR`. That needs neither the
    network nor the builder's code, which for several datasets fails to import lazily.
    """
    import tensorflow_datasets as tfds

    dataset, _, split = name.removeprefix(PREFIX).partition("@")
    root = Path(os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")).expanduser()
    built = [file.parent for file in (root / dataset).glob("*.*.*/dataset_info.json")]
    versions = [folder for folder in built if tfds.core.Version.is_valid(folder.name)]
    if not versions:
        raise UserError(
            f"{name} is not built in {root}. Set TFDS_DATA_DIR, or run: "
            f"tfds build {dataset} --file_format=array_record"
        )
    builder = tfds.builder_from_directory(max(versions, key=lambda v: tfds.core.Version(v.name)))
    try:
        source = builder.as_data_source(split=split or default_split)
    except (ValueError, NotImplementedError) as error:
        raise UserError(f"{name} cannot be read: {str(error).strip().splitlines()[0]}") from None
    classes = {
        key: feature.names
        for key, feature in builder.info.features.items()
        if isinstance(feature, tfds.features.ClassLabel)
    }
    for index in range(len(source)):
        record = {}
        for key, value in source[index].items():
            if key in classes:
                value = classes[key][value] if value >= 0 else ""
            record[key.lower()] = value.decode() if isinstance(value, bytes) else value
        yield record
