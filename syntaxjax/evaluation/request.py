"""What a run's last weights are to be measured on: a limit, any pairs, and any further probes."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from syntaxjax.config.catalogue import Catalogue
from syntaxjax.corpus.readers import files, tfds
from syntaxjax.corpus.readers.contents import hash_of_files
from syntaxjax.errors import UserError, require_choice
from syntaxjax.eval_data.minimal_pairs.reader import PairData, PairFiles
from syntaxjax.eval_data.rows import is_path
from syntaxjax.evaluation.selection import ProbeFiles, files_by_probe, probe_names, trackable
from syntaxjax.storage.buckets import cache_folder
from syntaxjax.storage.paths import local_path
from syntaxjax.storage.records import digest_of, write_records

DEFAULT_LIMIT = 200


@dataclasses.dataclass(frozen=True)
class Request:
    """It is stored, so that a later command need not name its parts again."""

    limit: int = DEFAULT_LIMIT  # pairs of each paradigm, and a tenth of the sentences; 0 is all
    pairs: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    order: str | None = dataclasses.field(default=None, compare=False)
    columns: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    pairs_hash: str | None = None
    probes: tuple[str, ...] = ()  # beyond those of every study
    files: tuple[tuple[str, str], ...] = ()  # (probe, path), for those that read their own

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        pairs, columns = (tuple(record.get(key, ())) for key in ("pairs", "columns"))
        return cls(
            *(record["limit"], pairs, record.get("order"), columns, record.get("pairs_hash")),
            probes=tuple(record.get("probes", ())),
            files=tuple(map(tuple, record.get("files", ()))),
        )

    def updated(self, named: "Asked", catalogue: Catalogue) -> "Request":
        """With what a user has named now in place of what was stored. Probes are added."""
        new_files = files_by_probe(named.files, catalogue)
        paths = dict(self.files) | new_files
        known, asked = trackable(catalogue), probe_names(named.probes)
        for name in asked:
            require_choice("A probe", name, known)
            if "files" in known[name].needs and name not in paths:
                raise UserError(f"The probe {name} needs data. Name it with --files {name}=PATH.")
        for path in new_files.values():
            hash_of_files(Path(path))  # so that a wrong path is found before any training
        probes = tuple(sorted({*self.probes, *asked, *paths}))
        added = dataclasses.replace(self, probes=probes, files=tuple(sorted(paths.items())))
        return added._with_pairs(named)

    def _with_pairs(self, named: "Asked") -> "Request":
        limit = self.limit if named.limit is None else named.limit
        if named.pairs is not None:
            new = Request(
                limit, _as_paths(named), *_how_to_read(named), None, self.probes, self.files
            )
        elif named.order or named.columns:
            order, columns = named.order or self.order, tuple(named.columns) or self.columns
            new = dataclasses.replace(self, limit=limit, order=order, columns=columns)
        elif limit != self.limit:
            new = dataclasses.replace(self, limit=limit)
        else:
            return self
        if not new.pairs:
            return new
        try:
            read = new._read
        except UserError as error:
            if named.pairs is not None:
                raise
            raise UserError(f"{error} Name the minimal pairs again, with --pairs.") from None
        new = dataclasses.replace(new, pairs_hash=read.hash)
        vars(new)["_read"] = read
        return new

    @functools.cached_property
    def _read(self) -> PairFiles:
        return PairFiles(self.pairs, self.limit or None, order=self.order, columns=self.columns)

    def open_pairs(self) -> PairFiles:
        if self._read.hash != self.pairs_hash:
            raise UserError(f"{self._read.name} has changed. Name the pairs again, with --pairs.")
        return self._read


class Asked(NamedTuple):
    """The parts of a request that a user has named."""

    limit: int | None = None
    pairs: PairData | None = None
    order: str | None = None
    columns: Sequence[str] = ()
    probes: Sequence[str] = ()
    files: ProbeFiles = ()


def _is_in_memory(pairs: Any) -> bool:
    return not (is_path(pairs) or (isinstance(pairs, list | tuple) and all(map(is_path, pairs))))


def _how_to_read(named: Asked) -> tuple[str | None, tuple[str, ...]]:
    return (None, ()) if _is_in_memory(named.pairs) else (named.order, tuple(named.columns))


def _as_paths(named: Asked) -> tuple[str, ...]:
    """Pairs from memory are put in the cache folder, since a config names its pairs by a path."""
    pairs: Any = named.pairs
    if not _is_in_memory(pairs):
        names = files.as_list(pairs)
        return tuple(name if tfds.is_tfds(name) else str(local_path(name)) for name in names)
    records = [pair.as_row() for pair in PairFiles(pairs, order=named.order, columns=named.columns)]
    path = cache_folder("pairs") / f"{digest_of(records)}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    write_records(path, records)
    return (str(path),)
