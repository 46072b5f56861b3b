"""Reading minimal pairs: the published suites, and a user's own files, lists and DataFrames."""

import collections
import logging
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from syntaxjax.corpus.datasets.dataset import is_dataset
from syntaxjax.corpus.readers import files, frames, tfds
from syntaxjax.errors import UserError, require_choice, require_positive
from syntaxjax.eval_data.minimal_pairs.file_statistics import (
    FileStatistics,
    name_groups,
    pair_digest,
    warn_of_doubts,
    without_copies,
)
from syntaxjax.eval_data.minimal_pairs.folders import file_sources
from syntaxjax.eval_data.minimal_pairs.formats import (
    ORDERS,
    MinimalPair,
    PairSource,
)
from syntaxjax.eval_data.minimal_pairs.suites import part_of_suite
from syntaxjax.eval_data.tables import (
    NamedRows,
    ReadSummary,
    column_names,
    is_path,
    summarise,
)

log = logging.getLogger(__name__)


#: (good, bad), and optionally a paradigm and then a phenomenon.
PairTuple: TypeAlias = tuple[str, str] | tuple[str, str, str] | tuple[str, str, str, str]
#: Files, folders, globs and TFDS names; or a DataFrame, dictionaries or tuples.
PairData: TypeAlias = files.Paths | NamedRows | Iterable[PairTuple]

#: Each run of a study asks for the same first pairs of the same files, for its curves.
_last_read: dict[Hashable, list[FileStatistics]] = {}


class PairFiles:
    """The pairs in input order, or the first `limit` of each paradigm.

    `order` is `good_first` or `bad_first`, for data that does not say which sentence is which.
    `columns` names the good and the bad column, and optionally the paradigm's and the
    phenomenon's. The attribute `read` says what was read, and `hash` identifies the pairs.
    `partial` says so if they are only a part of BLiMP or Zorro.
    """

    def __init__(
        self,
        paths: PairData,
        limit: int | None = None,
        encoding: str = "utf-8",
        order: str | None = None,
        columns: Sequence[str] = (),
    ) -> None:
        require_positive(limit=limit)
        if order:
            require_choice("order", order, ORDERS)
        named_columns = column_names(columns)
        if len(named_columns) not in (0, 2, 3, 4):
            raise UserError(
                "--columns takes the good sentence's column, the bad one's, and optionally the "
                "paradigm's and the phenomenon's."
            )
        self.name, sources = _sources(paths, encoding, order, named_columns)
        self.files = [source.rows.path for source in sources if source.rows.path]
        self._limit = limit
        statistics = _statistics_of(sources, limit, (encoding, order, *named_columns))
        self._statistics = without_copies(statistics)
        self._group_names = name_groups(self._statistics)

        # A sum of hashes, so that order and file format do not matter.
        sizes = collections.Counter[str]()
        digest = sum(map(pair_digest, self)) if limit else 0
        for file, names in zip(self._statistics, self._group_names, strict=True):
            for written, count in file.groups.items():
                paradigm = names[written][0]
                sizes[paradigm] = min(sizes[paradigm] + count, limit or sys.maxsize)
            digest += 0 if limit else file.digest(names)
        self.count, self.partial = sizes.total(), part_of_suite(sizes)
        self.hash = f"{digest % 2**256:064x}"
        if not self.count:
            raise UserError(f"There are no pairs in {self.name}.")
        self.read = self._summary(sum(file.groups.total() for file in statistics))
        warn_of_doubts(self._statistics, order)

    @classmethod
    def of(
        cls,
        data: "PairData | PairFiles",
        limit: int | None,
        encoding: str,
        order: str | None = None,
        columns: Sequence[str] = (),
    ) -> "PairFiles":
        """Reads `data`, unless a caller that measures many models has read it already."""
        return data if isinstance(data, PairFiles) else cls(data, limit, encoding, order, columns)

    def __iter__(self) -> Iterator[MinimalPair]:
        seen = collections.Counter[str]()
        for file, names in zip(self._statistics, self._group_names, strict=True):
            for pair in file.pairs:
                paradigm, phenomenon = names[pair.paradigm, pair.phenomenon]
                seen[paradigm] += 1
                if self._limit is None or seen[paradigm] <= self._limit:
                    yield MinimalPair(
                        pair.good, pair.bad, paradigm, phenomenon, pair.place, pair.prefixes
                    )

    def _summary(self, pairs_found: int) -> ReadSummary:
        sources = [file.source for file in self._statistics]
        groups = [group for names in self._group_names for group in names.values()]
        distinct = sum(file.groups.total() for file in self._statistics)
        counts = {
            "pairs": self.count,
            "paradigms": len({paradigm for paradigm, _ in groups}),
            "phenomena": len({phenomenon for _, phenomenon in groups}),
        }
        if distinct > self.count:
            counts["pairs_beyond_the_limit"] = distinct - self.count
        if pairs_found > distinct:
            counts["pairs_in_repeated_files"] = pairs_found - distinct
        if repeated := sum(file.repeated for file in self._statistics):
            counts["repeated_pairs"] = repeated
        row = next(iter(self)).as_row()
        first = {name.removeprefix("sentence_"): text for name, text in row.items()}
        orders = sorted({source.order for source in sources if source.order})
        read = summarise([source.rows for source in sources], counts, first)
        read["order"] = ", ".join(orders) or None
        return read


def _statistics_of(
    sources: Sequence[PairSource], limit: int | None, options: Hashable
) -> list[FileStatistics]:
    """With a limit, files are not read again if they are the last that were read, unchanged."""
    paths = [source.rows.path for source in sources if source.rows.path]
    if not limit or len(paths) < len(sources):
        return [FileStatistics(source, limit) for source in sources]
    names = [(source.paradigm, source.phenomenon) for source in sources]
    key = limit, options, *paths, *names, *map(files.hash_of_files, paths)
    if key not in _last_read:
        _last_read.clear()
        _last_read[key] = [FileStatistics(source, limit) for source in sources]
    return _last_read[key]


def _sources(
    data: Any, encoding: str, order: str | None, columns: Sequence[str]
) -> tuple[str, list[PairSource]]:
    """A name for the data, and its sources."""
    if is_path(data) or data is None:
        data = [data] if data else []
    elif isinstance(data, Iterable) and not (
        frames.is_data_frame(data) or isinstance(data, Mapping)
    ):
        data = list(data)
    if not (isinstance(data, list) and all(map(is_path, data))):
        source = PairSource(data, encoding, order, columns)
        return f"the {source.rows.format}", [source]

    names = files.as_list(data)
    if not names:
        raise UserError("There are no minimal pairs. Name a file or a folder of them.")
    if datasets := list(filter(is_dataset, names)):
        raise UserError(f"{datasets[0]} is a prepared dataset, not a set of minimal pairs.")
    local = [name for name in names if not tfds.is_tfds(name)]
    configs = [config for name in filter(tfds.is_tfds, names) for config in tfds.each_config(name)]
    sources = file_sources(local, encoding, order, columns)
    sources += [PairSource(config, encoding, order, columns) for config in configs]
    return " ".join(names), sources
