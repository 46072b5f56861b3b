"""Choosing the probes of a request that have data to read: in training, `track` and `compare`."""

import logging
from collections.abc import Callable

from syntaxjax.config.catalogue import Catalogue
from syntaxjax.config.keys import Config
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.errors import UserError, require_choice, require_positive
from syntaxjax.evaluation.measurement import LazyModel, Measurement
from syntaxjax.evaluation.request import Request, files_by_probe, probe_names, trackable
from syntaxjax.probes.results import Result
from syntaxjax.runs.loading import Model

log = logging.getLogger(__name__)


def select_measurements(
    request: Request, catalogue: Catalogue, dataset: Dataset | None, is_pretrained: bool
) -> list[Measurement]:
    """`all` leaves out the probes that have no data to read. A probe with files is always chosen.

    Args:
        request: What the user has named.
        catalogue: The probes that there are.
        dataset: The run's, whose held-out part stands in for text and trees that are not named.
        is_pretrained: Whether the model has seen more than that dataset, so that its counts are
            unknown.
    """
    require_positive(limit=request.sentences)
    probes, names = trackable(catalogue), list(request.probes)
    held_out = dataset.dev.counts if dataset else {"arcs": 0, "tokens": 0}
    in_run = {"treebank": held_out["arcs"], "text": held_out["tokens"], "counts": not is_pretrained}

    def lacking(name: str) -> list[str]:
        needs = probes[name].needs
        return [kind for kind in needs if not (request.names(kind, name) or in_run.get(kind))]

    if names == ["all"]:
        usual = [name for name, x in probes.items() if x.in_all and "files" not in x.needs]
        names = [name for name in usual if not lacking(name)]
        if left_out := [name for name in usual if name not in names]:
            kinds = dict.fromkeys(kind for name in left_out for kind in lacking(name))
            log.info("Leaving out %s: no %s.", ", ".join(left_out), " or ".join(kinds))
    if not names:
        raise UserError(f"Name some probes, or all: {', '.join(probes)}.")
    for name in names:
        require_choice("A probe", name, probes, "Name the file of one of your own in components.")
        if absent := lacking(name):
            form = f", as {name}=PATH" if absent[0] == "files" else ""
            raise UserError(
                f"The probe {name} needs data. Name it with --{absent[0]} or "
                f"probes.{absent[0]}{form}."
            )

    measurements = []
    for name in dict.fromkeys([*names, *request.files]):
        probe = probes[name]
        options = {"limit": request.limit if "pairs" in probe.needs else request.sentences}
        if "files" in probe.needs:
            options = probe.study_options(request.limit)
        measurements.append(Measurement(probe, request, options))
    return measurements


def probes_in_training(config: Config) -> Callable[[Model], list[Result]] | None:
    """What the trainer calls at the steps that `probes` names. It gives lines for the log."""
    keys = config.probes
    if not keys.names:
        return None
    catalogue = Catalogue(config.components)
    request = Request(
        probes=probe_names(keys.names),
        limit=keys.pairs_limit or keys.limit or None,
        sentences=keys.limit or None,
        pairs=keys.pairs or None,
        order=keys.pairs_order or None,
        columns=keys.pairs_columns.split(",") if keys.pairs_columns else (),
        treebank=keys.treebank or None,
        text=keys.text or None,
        counts=keys.counts or None,
        files=files_by_probe(keys.files, catalogue),
    )
    dataset, is_pretrained = Dataset(config.data.path), bool(config.model.pretrained)
    measurements = select_measurements(request, catalogue, dataset, is_pretrained)

    def lines_for_log(model: Model) -> list[Result]:
        lazy = LazyModel(model)
        return [measurement.run(lazy).as_line() for measurement in measurements]

    return lines_for_log
