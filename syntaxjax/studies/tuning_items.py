"""The items that a search tunes on, which the study then never reports."""

import collections
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from syntaxjax.config.catalogue import Catalogue
from syntaxjax.errors import UserError
from syntaxjax.eval_data.minimal_pairs.formats import MinimalPair
from syntaxjax.evaluation.measures import Measure
from syntaxjax.evaluation.request import Request, files_by_probe, item_key, pair_key
from syntaxjax.probes.base import Probe
from syntaxjax.storage.records import digest_of, write_records
from syntaxjax.studies.grids import Search
from syntaxjax.studies.planning import needs_of


@dataclasses.dataclass(frozen=True)
class TuningItems:
    request: Request  # what the search's runs are measured on
    description: str
    hash: str
    pairs: Sequence[MinimalPair] = ()
    in_files: Sequence[str] = ()  # as `Probe.item_texts` gives them

    def withheld_from(self, reported: Request, catalogue: Catalogue) -> Request:
        request = dataclasses.replace(
            reported,
            tuning_pairs=reported.tuning_pairs.union(map(pair_key, self.pairs)),
            tuning_files=reported.tuning_files.union(map(item_key, self.in_files)),
        )
        request.require_untuned_files(catalogue)
        return request

    def save(self, folder: Path) -> None:
        """Writes the file of pairs that the request names."""
        folder.mkdir(parents=True, exist_ok=True)
        if self.pairs:
            write_records(_file(folder, self.hash), [pair.as_row() for pair in self.pairs])


def reads_held_out_text(measure: Measure, catalogue: Catalogue) -> bool:
    """Then the search reads the dev part of a dataset, and the study reports its test part."""
    return bool({"text", "treebank"} & set(needs_of(measure, catalogue)))


def tuning_items(
    search: Search, measure: Measure, reported: Request, catalogue: Catalogue, folder: Path
) -> TuningItems:
    """`reported` is the study's request, and `folder` the search's. Nothing is written."""
    needs, probes = needs_of(measure, catalogue), [measure.probe] if measure.probe else []
    request = Request(probes, reported.limit, only_named=True)
    if "files" in needs:
        return _of_files(measure.probe, files_by_probe(search.files, catalogue), request, catalogue)
    if search.files:
        raise UserError(f"The search's measure, {measure.name}, reads no files. Drop its files.")
    if "pairs" in needs:
        return _of_pairs(search.share, request, reported, folder)
    if reads_held_out_text(measure, catalogue):
        return TuningItems(request, "the dev part of the dataset", digest_of(request.limit))
    raise UserError(
        f"The search has no tuning items, because {measure.name} reads no pairs, files or held-out "
        'text that could be set aside. Give the search another, as in "measure": "loss".'
    )


def _of_files(
    probe: str, files: dict[str, str], request: Request, catalogue: Catalogue
) -> TuningItems:
    if probe not in files:
        raise UserError(
            f"The search has no tuning items for {probe}. Give it files that the study does not "
            f'report, with "files": {{"{probe}": PATH}}.'
        )
    request, path = dataclasses.replace(request, files={probe: files[probe]}), Path(files[probe])
    content = digest_of([request.hash_for("files", probe), request.limit])
    texts = list(catalogue.find(Probe, probe)().item_texts(path))
    return TuningItems(request, f"the items of {path.name}", content, in_files=texts)


def _of_pairs(share: float, request: Request, reported: Request, folder: Path) -> TuningItems:
    """In each paradigm, those with the lowest hashes: a sample that no order or format changes."""
    whole = Request(pairs=reported.pairs, order=reported.order, columns=reported.columns)
    paradigms: dict[str, dict[str, MinimalPair]] = collections.defaultdict(dict)
    for pair in whole.opened_pairs:
        paradigms[pair.paradigm][pair_key(pair)] = pair
    chosen = []
    for _, pairs in sorted(paradigms.items()):
        count = min(max(1, round(share * len(pairs))), len(pairs) - 1, request.limit or len(pairs))
        chosen += [pairs[key] for key in sorted(pairs)[:count]]
    if not chosen:
        raise UserError(
            f"The search has no tuning items, because no paradigm of {whole.opened_pairs.name} has "
            "two pairs: one to tune on, and one to report. Name more pairs."
        )
    content = digest_of([[pair.paradigm, pair_key(pair), pair.good] for pair in chosen])
    request = dataclasses.replace(request, pairs=[str(_file(folder, content))])
    description = f"{len(chosen):,} minimal pairs, drawn from each paradigm"
    return TuningItems(request, description, content, chosen)


def _file(folder: Path, content_hash: str) -> Path:
    return folder / f"tuning_pairs_{content_hash[:8]}.jsonl"
