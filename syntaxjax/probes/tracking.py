"""Probes over time: during training, or afterwards over a run's checkpoints."""

import dataclasses
import hashlib
import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from syntaxjax.corpus import files, tfds
from syntaxjax.corpus.dataset import Dataset, is_dataset
from syntaxjax.corpus.pairs import PairFiles
from syntaxjax.corpus.readers import find_sources
from syntaxjax.errors import UserError, require_choice, require_positive
from syntaxjax.locks import exclusive
from syntaxjax.probes.anisotropy import anisotropy
from syntaxjax.probes.complexity import attention_entropy, empirical_fisher, weight_norm
from syntaxjax.probes.context import context_window
from syntaxjax.probes.frequency_bias import frequency_bias
from syntaxjax.probes.frequency_direction import frequency_direction
from syntaxjax.probes.geometry import cka, intrinsic_dimension
from syntaxjax.probes.pairs import minimal_pairs
from syntaxjax.probes.perplexity import perplexity
from syntaxjax.probes.results import Result
from syntaxjax.probes.steering import frequency_steering
from syntaxjax.probes.uas import attention_uas
from syntaxjax.probes.undertrained import undertrained_tokens
from syntaxjax.runs.folder import Run, find_run
from syntaxjax.runs.models import Model, ModelLike, load_checkpoint
from syntaxjax.storage import append_record, read_records, write_records

log = logging.getLogger(__name__)

TRACKED = Path("probes/results.jsonl")


class Probe(NamedTuple):
    function: Callable[..., Result]
    headline: str
    needs: tuple[str, ...]  # one of pairs, treebank and text, if any; then counts


PROBES = {
    "pairs": Probe(minimal_pairs, "accuracy", ("pairs",)),
    "perplexity": Probe(perplexity, "perplexity", ("text",)),
    "uas": Probe(attention_uas, "uas", ("treebank",)),
    "frequency_bias": Probe(frequency_bias, "bias", ("pairs", "counts")),
    "anisotropy": Probe(anisotropy, "anisotropy", ("text",)),
    "frequency_direction": Probe(frequency_direction, "held_out_pearson", ("counts",)),
    "undertrained": Probe(undertrained_tokens, "lowest_indicator", ()),
    "steering": Probe(frequency_steering, "shift", ("text", "counts")),
    "twonn": Probe(intrinsic_dimension, "dimension", ("text",)),
    "weight_norm": Probe(weight_norm, "weight_norm", ()),
    "fisher": Probe(empirical_fisher, "fisher", ("text",)),
    "attention_entropy": Probe(attention_entropy, "entropy", ("text",)),
    "cka": Probe(cka, "cka", ("text",)),
    "context": Probe(context_window, "gain", ("text",)),
}


@dataclasses.dataclass(frozen=True)
class TrackedProbe:
    name: str
    options: dict[str, Any]
    series: str  # equal for measurements of the same probe on the same data

    def __call__(self, model: Model) -> dict[str, Any]:
        values = PROBES[self.name].function(model, **self.options)
        del values["model"]
        return {"step": model.step, "probe": self.name, "series": self.series, **values}


def probe_names(names: str | Sequence[str]) -> list[str]:
    """They may be separated by commas."""
    return (names if isinstance(names, str) else ",".join(names)).replace(",", " ").split()


def tracked_probes(
    names: str | Sequence[str],
    data: Mapping[str, Any],
    limit: int | None,
    dataset: Dataset | None,
    pretrained: bool,
    encoding: str = "utf-8",
    pairs_limit: int | None = None,
) -> list[TrackedProbe]:
    """`all` leaves out those that have no data to read."""
    listed = probe_names(names)
    require_positive(limit=limit)
    held_out = dataset.dev.counts if dataset else {"arcs": 0, "tokens": 0}
    defaults = {"treebank": held_out["arcs"], "text": held_out["tokens"], "counts": not pretrained}
    lacking = {kind for kind in data if not (data[kind] or defaults.get(kind))}
    if listed == ["all"]:
        listed = [name for name, probe in PROBES.items() if not lacking & set(probe.needs)]
        if left_out := [name for name in PROBES if name not in listed]:
            log.info("Leaving out %s: no %s.", ", ".join(left_out), " or ".join(sorted(lacking)))
    if not listed:
        raise UserError(f"Name some probes, or all: {', '.join(PROBES)}.")
    probes = []
    for name in dict.fromkeys(listed):
        require_choice("A probe", name, PROBES)
        function, _, needs = PROBES[name]
        for kind in lacking & set(needs):
            raise UserError(f"The probe {name} needs data. Name it with --{kind} or probes.{kind}.")
        # Step 0 is the control of a series.
        most = pairs_limit if pairs_limit and "pairs" in needs else limit
        offered: dict[str, Any] = {"control": False, "limit": most, "encoding": encoding}
        offered |= {"counts": data["counts"] or None}
        identity = [name]
        if "pairs" in needs:
            offered["data"] = PairFiles(data["pairs"], most, encoding)
            identity += [str(most), offered["data"].hash]
        elif needs and needs[0] != "counts":
            offered["data"] = data[needs[0]] or None
            identity += [str(most), *_content_hashes(data[needs[0]], encoding)]
        accepted = inspect.signature(function).parameters
        if "counts" in accepted and data["counts"]:
            identity += ["counts", *_content_hashes(data["counts"], encoding)]
        series = hashlib.sha256(" ".join(identity).encode()).hexdigest()[:12]
        options = {key: value for key, value in offered.items() if key in accepted}
        probes.append(TrackedProbe(name, options, series))
    return probes


def _content_hashes(paths: files.Paths | None, encoding: str) -> list[str]:
    if not paths:
        return []
    if datasets := list(filter(is_dataset, files.as_list(paths))):
        return [Dataset(path).manifest["fingerprint"] for path in datasets]
    sources = find_sources(paths)
    return [encoding, *(name if tfds.is_tfds(name) else _file_hash(name) for name in sources)]


def _file_hash(name: str) -> str:
    with Path(name).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def open_run(model: ModelLike) -> Run:
    name = model.name if isinstance(model, Model) else model
    found = find_run(str(name))
    if not found or found[1] is not None:
        raise UserError(f"{name} is not a run. Name the --workdir of `syntaxjax train`.")
    return found[0]


def track(
    model: ModelLike,
    probes: str | Sequence[str] = "all",
    *,
    pairs: files.Paths | None = None,
    treebank: files.Paths | None = None,
    text: files.Paths | None = None,
    counts: files.Paths | None = None,
    limit: int | None = 200,
    encoding: str = "utf-8",
) -> list[Result]:
    """Runs probes on each checkpoint of a run, and returns their results in the order of steps.

    Results are kept in RUN/probes/results.jsonl, and what is there for the same data and limit
    is not measured again. `treebank` and `text` default to the run's held-out sentences.
    """
    opened = open_run(model)
    data = {"pairs": pairs, "treebank": treebank, "text": text, "counts": counts}
    dataset = None
    try:
        dataset = opened.dataset()
    except UserError:
        log.info("The run's dataset has moved, so its held-out text is not available.")
    pretrained, path = bool(opened.config["model"]["pretrained"]), opened.path / TRACKED
    wanted = tracked_probes(probes, data, limit, dataset, pretrained, encoding)
    with exclusive(path.parent):
        records = read_records(path)
        write_records(path, records)  # drops a line that an interruption left unfinished
        done = {(record["step"], record["series"]): record for record in records}
        steps = opened.steps
        for step in steps:
            missing = [probe for probe in wanted if (step, probe.series) not in done]
            log.info("Step %d: %s", step, ", ".join(p.name for p in missing) or "already measured")
            if not missing:
                continue
            checkpoint = load_checkpoint(opened, step)
            for probe in missing:
                done[step, probe.series] = probe(checkpoint)
                append_record(path, done[step, probe.series])
    return [done[step, probe.series] for step in steps for probe in wanted]
