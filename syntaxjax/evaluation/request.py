"""Which probes are asked for, and on which data. Training and every command ask in this form."""

import dataclasses
import functools
import glob
import hashlib
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self, cast

from syntaxjax.config.catalogue import Catalogue
from syntaxjax.corpus.readers import tfds
from syntaxjax.corpus.readers.files import FileName, files_under, hash_of_files
from syntaxjax.corpus.readers.passages import TextData, is_named, named_paths
from syntaxjax.errors import UserError, require_choice
from syntaxjax.eval_data.minimal_pairs.formats import MinimalPair
from syntaxjax.eval_data.minimal_pairs.reader import PairData, PairFiles
from syntaxjax.eval_data.tables import column_names, is_path
from syntaxjax.inference.text import content_hash
from syntaxjax.probes.base import COMMON_HELP, Probe
from syntaxjax.storage.paths import PathLike, cache_folder, is_remote, local_path, location
from syntaxjax.storage.records import digest_of, read_records, write_records
from syntaxjax.storage.results import StoredPairs, StoredRequest
from syntaxjax.storage.study_folder import read_study

log = logging.getLogger(__name__)

DEFAULT_LIMIT = 200
#: The files of the probes that read their own, by probe: a dictionary, or text as `NAME=PATH`.
ProbeFiles = Mapping[str, PathLike] | Sequence[str]
#: The help of the arguments that `study`, `report`, `compare` and `track` share, for `with_help`.
DATA_HELP = COMMON_HELP | {
    "order": "`good_first` or `bad_first`, for pairs that do not say which sentence is which.",
    "columns": "The good and the bad column, and any paradigm's, if they have unusual names.",
    "probes": "Further probes to measure on the last weights, such as `structural`.",
    "files": 'By name, the data of probes that read their own, as in `{"syntaxgym": "suites"}`.',
    "references": "Published models or other runs, to measure on the same items as rows of their "
    "own; by default those of the last report in this folder.",
}


def probe_names(names: str | Sequence[str]) -> list[str]:
    """They may be separated by commas."""
    return (names if isinstance(names, str) else ",".join(names)).replace(",", " ").split()


def trackable(catalogue: Catalogue) -> dict[str, Probe]:
    return {probe.name: probe() for probe in catalogue.all(Probe) if "track" in probe.commands}


def files_by_probe(files: ProbeFiles, catalogue: Catalogue) -> dict[str, str]:
    """As paths that mean the same from any working folder."""
    if isinstance(files, str):
        files = re.split(r",\s*(?=\w+=)", files) if files else []
    named = files.items() if isinstance(files, Mapping) else (x.partition("=")[::2] for x in files)
    readers = [name for name, probe in trackable(catalogue).items() if "files" in probe.needs]
    paths = {}
    for name, path in named:
        if not path:
            raise UserError(f"Name a probe's files as PROBE=PATH, such as {readers[0]}={name}.")
        require_choice("A probe that takes files", name, readers)
        paths[name] = str(local_path(path))
    return paths


def pair_key(pair: MinimalPair) -> str:
    """Equal for a pair's copies, in any file, paradigm or format, and in either order."""
    return item_key("\n".join(sorted([pair.good, pair.bad])))


def item_key(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    """What a user has named. Text, trees and counts that are not named are the run's own.

    A request reads and hashes its data once, however many models are measured on it.
    """

    probes: Sequence[str] = ()  # in a study or report, beyond those of every study
    limit: int | None = None  # pairs of each paradigm; 0 is all
    sentences: int | None = None  # a study or report leaves this to `Probe.study_options`
    pairs: PairData | None = None
    order: str | None = None
    columns: Sequence[str] = ()
    treebank: TextData | None = None
    text: TextData | None = None
    counts: TextData | None = None
    files: Mapping[str, str] = dataclasses.field(default_factory=dict)  # by probe
    encoding: str = "utf-8"
    stored_hash: str | None = None  # stands for pairs that are not, or cannot be, read again
    only_named: bool = False  # whether a study or report measures no probes but `probes`
    tuning_pairs: frozenset[str] = frozenset()  # the `pair_key`s of those that are left out
    tuning_files: frozenset[str] = frozenset()  # the `item_key`s that no probe's files may have
    _text_hashes: dict[str, str] = dataclasses.field(default_factory=dict, init=False)  # by kind
    _by_limit: dict[int | None, "Request"] = dataclasses.field(default_factory=dict, init=False)

    def names(self, kind: str, probe: str) -> bool:
        """Whether it names data of this kind for that probe."""
        return probe in self.files if kind == "files" else is_named(getattr(self, kind))

    def data_for(self, kind: str, probe: str) -> Any:
        """What the probe is given. Paths are marked, so that it cannot score one as a sentence."""
        if not self.names(kind, probe):
            return None
        if kind == "pairs":
            return self.opened_pairs
        data = self.files[probe] if kind == "files" else getattr(self, kind)
        return [FileName(path) for path in named_paths(data)] or data

    def hash_for(self, kind: str, probe: str) -> str:
        if kind == "files":
            return hash_of_files(Path(self.files[probe]))
        if kind == "pairs":
            return self.stored_hash or self.opened_pairs.hash
        if kind not in self._text_hashes:
            self._text_hashes[kind] = content_hash(getattr(self, kind), self.encoding)
        return self._text_hashes[kind]

    @functools.cached_property
    def opened_pairs(self) -> PairFiles:
        """The limit counts only the pairs that no search has tuned on."""
        data, limit = _readable(self.pairs), self.limit or None
        if not self.tuning_pairs:
            return PairFiles(data, limit, self.encoding, self.order, self.columns)
        whole = PairFiles(data, None, self.encoding, self.order, self.columns)
        rows = [pair.as_row() for pair in whole if pair_key(pair) not in self.tuning_pairs]
        if not rows:
            raise UserError(f"A search has tuned on all of {whole.name}, so none can be reported.")
        if tuned_on := whole.count - len(rows):
            log.info("Leaving out the %s pairs that a search has tuned on.", f"{tuned_on:,}")
        kept = PairFiles(rows, limit)
        kept.name = whole.name
        return kept

    def without_tuning_items_of(self, others: Sequence["Request"]) -> "Request":
        return dataclasses.replace(
            self,
            tuning_pairs=self.tuning_pairs.union(*(other.tuning_pairs for other in others)),
            tuning_files=self.tuning_files.union(*(other.tuning_files for other in others)),
        )

    def require_untuned_files(self, catalogue: Catalogue) -> None:
        """A probe reads its own files, so tuning items cannot be left out of them as pairs are."""
        probes = trackable(catalogue)
        for name, path in self.files.items() if self.tuning_files else ():
            if name in probes and Path(path).exists():  # otherwise nothing more is measured
                texts = probes[name].item_texts(Path(path))
                if shared := [text for text in texts if item_key(text) in self.tuning_files]:
                    raise UserError(
                        f"The search tunes on {len(shared):,} of the items in {path}, such as "
                        f"{shared[0][:80]!r}. Keep the search's files and the reported ones apart."
                    )

    def with_limit(self, limit: int | None) -> "Request":
        if (limit or None) == (self.limit or None):
            return self
        if self.stored_hash:
            raise UserError("The pairs cannot be read again. Name them with --pairs.")
        return self._by_limit.setdefault(limit, dataclasses.replace(self, limit=limit))

    # A study or report stores its request, so that a later command need not name it again.

    @classmethod
    def from_record(cls, record: StoredRequest) -> Self:
        return cls(
            probes=record["probes"],
            limit=record["limit"],
            pairs=record["pairs"],
            order=record["order"],
            columns=record["columns"],
            files=dict(record["files"]),
            stored_hash=record["pairs_hash"],
            only_named=record.get("only_named", False),
            tuning_pairs=frozenset(record.get("tuning_pairs", "").split()),
            tuning_files=frozenset(record.get("tuning_files", ())),
        )

    def as_record(self) -> StoredRequest:
        return StoredRequest(
            limit=self.limit or 0,
            pairs=self.pair_paths,
            order=self.order,
            columns=column_names(self.columns),
            pairs_hash=self.hash_for("pairs", "") if self.pair_paths else None,
            probes=list(self.probes),
            files=sorted(self.files.items()),
            only_named=self.only_named,
            tuning_pairs=" ".join(sorted(self.tuning_pairs)),
            tuning_files=sorted(self.tuning_files),
        )

    @property
    def pair_paths(self) -> list[str]:
        """Those of a request that `updated` or `from_record` has made."""
        return list(cast(Sequence[str], self.pairs or ()))

    @property
    def digest(self) -> str:
        """Equal for stored requests that ask the same, wherever their pairs lie."""
        record = self.as_record()
        probes = [record["probes"], self.only_named]
        return digest_of([record["limit"], record["pairs_hash"], probes, record["files"]])

    def updated(self, named: "Request", catalogue: Catalogue) -> "Request":
        """This stored request, with what a user has named now. Probes are added to its own.

        The pairs are read again, since their file may have been edited.
        """
        files, known = {**self.files, **named.files}, trackable(catalogue)
        for name in named.probes:
            require_choice("A probe", name, known)
            if "files" in known[name].required_data and name not in files:
                raise UserError(f"The probe {name} needs data. Name it with --files {name}=PATH.")
        for path in named.files.values():
            files_under(Path(path))  # finds a wrong path
        limit = self.limit if named.limit is None else named.limit
        without_pairs = Request(
            probes=sorted({*self.probes, *named.probes, *files}),
            limit=limit,
            files=files,
            only_named=self.only_named or named.only_named,
            tuning_pairs=self.tuning_pairs,
            tuning_files=self.tuning_files,
        )
        without_pairs.require_untuned_files(catalogue)
        if is_named(named.pairs):
            request = dataclasses.replace(without_pairs, **storable_pairs(named))
            request.as_record()  # reads the pairs
            return request

        paths = self.pair_paths
        order, columns = named.order or self.order, named.columns or self.columns
        request = dataclasses.replace(without_pairs, pairs=paths, order=order, columns=columns)
        try:
            request.as_record()
        except UserError as error:
            is_gone = not any(Path(path).exists() or glob.glob(path) for path in paths)  # noqa: PTH207
            if is_gone and (limit, order, columns) == (self.limit, self.order, self.columns):
                return dataclasses.replace(request, stored_hash=self.stored_hash)
            raise UserError(f"{error} Name the minimal pairs again, with --pairs.") from None
        return request


def tuning_pairs_of(study: str) -> frozenset[str]:
    """The keys of the pairs that the search in this folder has tuned on; none without a folder."""
    if not study:
        return frozenset()
    if not (record := read_study(location(study)).request):
        raise UserError(f"probes.pairs_without is {study}, which is not a study's folder.")
    return Request.from_record(record).tuning_pairs


def _readable(pairs: PairData | None) -> PairData:
    """The reader takes local files, and a study in a bucket keeps there the pairs that it split."""
    path = pairs[0] if isinstance(pairs, list) and len(pairs) == 1 else pairs
    if isinstance(path, str) and is_remote(path) and path.endswith(".jsonl"):
        return read_records(location(path))
    return () if pairs is None else pairs


def storable_pairs(request: Request) -> StoredPairs:
    """Paths are made absolute, and pairs in memory are written to the cache folder."""
    names = request.pairs if isinstance(request.pairs, list | tuple) else [request.pairs]
    if all(map(is_path, names)):
        paths = [name if tfds.is_tfds(name) else str(local_path(name)) for name in map(str, names)]
        return StoredPairs(pairs=paths, order=request.order, columns=column_names(request.columns))
    rows = [pair.as_row() for pair in request.with_limit(None).opened_pairs]
    path = cache_folder("pairs") / f"{digest_of(rows)}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    write_records(path, rows)
    return StoredPairs(pairs=[str(path)], order=None, columns=[])
