"""Probes over time: choosing them with their data, and reading back what they measured."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from syntaxjax.config.catalogue import Catalogue
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.corpus.readers.passages import TextData, is_named
from syntaxjax.errors import UserError, require_choice, require_positive
from syntaxjax.eval_data.minimal_pairs.reader import PairData, PairFiles
from syntaxjax.evaluation.measurement import Measurement
from syntaxjax.inference.text import content_hash
from syntaxjax.probes.base import DATA_KINDS, Probe
from syntaxjax.runs.loading import Model
from syntaxjax.storage.paths import PathLike, local_path

log = logging.getLogger(__name__)


#: The files of the probes that read their own, by probe: a dictionary, or text as `NAME=PATH`.
ProbeFiles = Mapping[str, PathLike] | Sequence[str]
_SHARED = tuple(kind for kind in DATA_KINDS if kind != "files")


class ProbeData(NamedTuple):
    """What a user has named. Text, trees and counts default to the run's own."""

    pairs: PairData | PairFiles | None = None
    treebank: TextData | None = None
    text: TextData | None = None
    counts: TextData | None = None
    encoding: str = "utf-8"
    order: str | None = None
    columns: Sequence[str] = ()
    files: ProbeFiles = ()


def files_by_probe(files: ProbeFiles, catalogue: Catalogue) -> dict[str, str]:
    """As paths that mean the same from any working folder."""
    if isinstance(files, str):
        files = re.split(r",\s*(?=\w+=)", files) if files else []
    named = files.items() if isinstance(files, Mapping) else (x.partition("=")[::2] for x in files)
    readers = [name for name, probe in trackable(catalogue).items() if "files" in probe.needs]
    found = {}
    for name, path in named:
        if not path:
            raise UserError(f"Name a probe's files as PROBE=PATH, such as {readers[0]}={name}.")
        require_choice("A probe that takes files", name, readers)
        found[name] = str(local_path(path))
    return found


def probe_names(names: str | Sequence[str]) -> list[str]:
    """They may be separated by commas."""
    return (names if isinstance(names, str) else ",".join(names)).replace(",", " ").split()


def trackable(catalogue: Catalogue) -> dict[str, Probe]:
    return {each.name: each() for each in catalogue.all(Probe) if "track" in each.commands}


def tracked_measurements(
    names: str | Sequence[str],
    catalogue: Catalogue,
    data: ProbeData,
    limits: tuple[int | None, int | None],
    dataset: Dataset | None,
    is_pretrained: bool,
) -> list[Measurement]:
    """`limits` are of sentences, and of each paradigm's pairs. Step 0 is the control of a series.

    `all` leaves out the probes that have no data to read. A probe with files is always chosen.
    """
    require_positive(limit=limits[0])
    probes, listed = trackable(catalogue), probe_names(names)
    files = files_by_probe(data.files, catalogue)
    named = {kind: each for kind in _SHARED if is_named(each := getattr(data, kind))}
    held_out = dataset.dev.counts if dataset else {"arcs": 0, "tokens": 0}
    own = {"treebank": held_out["arcs"], "text": held_out["tokens"], "counts": not is_pretrained}

    def lacking(name: str) -> list[str]:
        there = {
            *named,
            *(kind for kind in own if own[kind]),
            *(["files"] if name in files else []),
        }
        return [kind for kind in probes[name].needs if kind not in there]

    if listed == ["all"]:
        usual = [name for name, x in probes.items() if x.in_all and "files" not in x.needs]
        listed = [name for name in usual if not lacking(name)]
        if left_out := [name for name in usual if name not in listed]:
            kinds = dict.fromkeys(kind for name in left_out for kind in lacking(name))
            log.info("Leaving out %s: no %s.", ", ".join(left_out), " or ".join(kinds))
    if not listed:
        raise UserError(f"Name some probes, or all: {', '.join(probes)}.")
    for name in listed:
        require_choice("A probe", name, probes, "Name the file of one of your own in components.")
        if absent := lacking(name):
            form = f", as {name}=PATH" if absent[0] == "files" else ""
            raise UserError(
                f"The probe {name} needs data. Name it with --{absent[0]} or "
                f"probes.{absent[0]}{form}."
            )

    chosen = [probes[name] for name in dict.fromkeys([*listed, *files])]
    needed = {"counts", *(kind for probe in chosen for kind in probe.needs)}
    named = {kind: each for kind, each in named.items() if kind in needed}
    hashes = {kind: content_hash(named[kind], data.encoding) for kind in named.keys() - {"pairs"}}
    if "pairs" in named:
        named["pairs"] = PairFiles.of(
            named["pairs"], limits[1], data.encoding, data.order, data.columns
        )
        hashes["pairs"] = named["pairs"].hash
    measurements = []
    for probe in chosen:
        options = {"limit": limits[1] if "pairs" in probe.needs else limits[0]}
        if "files" in probe.needs:
            options = probe.study_options(limits[1])
        measurement = Measurement(probe, {**options, "encoding": data.encoding}, named, hashes)
        measurements.append(measurement.with_files(files.get(probe.name)))
    return measurements


def measurements_in_training(config: ConfigDict) -> list[Measurement]:
    keys = config.probes
    if not keys.names:
        return []
    data = ProbeData(
        pairs=keys.pairs or None,
        treebank=keys.treebank or None,
        text=keys.text or None,
        counts=keys.counts or None,
        order=keys.pairs_order or None,
        columns=keys.pairs_columns.split(",") if keys.pairs_columns else (),
        files=keys.files,
    )
    limits = keys.limit or None, keys.pairs_limit or keys.limit or None
    dataset, is_pretrained = Dataset(config.data.path), bool(config.model.pretrained)
    catalogue = Catalogue(config.components)
    return tracked_measurements(keys.names, catalogue, data, limits, dataset, is_pretrained)


def probes_in_training(config: ConfigDict) -> Callable[[Model], list[dict[str, Any]]] | None:
    """What the trainer calls at the steps that `probes` names. It gives lines for the log."""
    measurements = measurements_in_training(config)
    return (lambda model: [each(model) for each in measurements]) if measurements else None
