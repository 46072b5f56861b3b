"""Choosing a request's probes, and running each on its data, with its control."""

import functools
import inspect
import json
import logging
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from syntaxjax.config.catalogue import Catalogue, is_shipped
from syntaxjax.config.keys import Config
from syntaxjax.config.source_hash import source_hash
from syntaxjax.config.user_code import explained
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.errors import UserError, require_choice, require_positive
from syntaxjax.evaluation.request import (
    Request,
    files_by_probe,
    probe_names,
    trackable,
    tuning_pairs_of,
)
from syntaxjax.inference.text import MissingData
from syntaxjax.probes.base import UNTRAINED, Headline, Probe
from syntaxjax.probes.records import METADATA_KEYS, ProbeRecord, dataset_hashes, declarations
from syntaxjax.probes.results import Result, read_as_written, result, with_untrained
from syntaxjax.runs.loading import (
    Model,
    interventions_id,
    load_checkpoint,
    stored_weights_id,
    untrained_model,
    weights_id,
)
from syntaxjax.runs.run import Run
from syntaxjax.storage.records import digest_of, plain
from syntaxjax.storage.results import OPTIONAL_COUNTS, PART_OF_DATASET, WHOLE_DATASET, Inputs

log = logging.getLogger(__name__)


def run_probe(probe: Probe, model: Model, options: Mapping[str, Any], control: bool) -> Result:
    """`control` adds the untrained model's headlines, where declared and the probe lacks them."""
    with explained():
        values = _checked(probe, probe.measure(model, **options))
        lacking = [
            headline
            for headline in _left_to_control(probe)
            if headline.key in values and headline.control_key not in values
        ]
        if control and lacking:
            untrained = _checked(probe, probe.measure(untrained_model(model), **options))
            values |= {h.control_key: untrained[h.key] for h in lacking if h.key in untrained}
    return result(model, values if probe.follows_word_order() else read_as_written(model, values))


def _takes(probe: Probe, argument: str) -> bool:
    return argument in inspect.signature(probe.measure).parameters


def _left_to_control(probe: Probe) -> list[Headline]:
    """The headlines whose untrained control the probe leaves to `run_probe`."""
    declared = [headline for headline in probe.headlines if headline.control == UNTRAINED]
    return [] if _takes(probe, "control") else declared


def _checked(probe: Probe, given: Any) -> Result:
    if not isinstance(given, Mapping):
        raise UserError(f"The probe {probe.name} must return a dictionary of results.")
    values = plain(given)
    if taken := [key for key in METADATA_KEYS if key in values]:
        raise UserError(f"The probe {probe.name} returns the key {taken[0]}. Rename it.")
    for headline in probe.headlines:
        is_missing = headline == probe.headline and headline.key not in values
        if is_missing or not isinstance(values.get(headline.key), int | float | None):
            raise UserError(
                f"The probe {probe.name} must return its headline, {headline.key}, as a number."
            )
    try:
        json.dumps(values)
    except TypeError as error:
        raise UserError(f"The probe {probe.name} must return numbers and text: {error}.") from None
    return values


class LazyModel:
    """A model, or a run's checkpoint whose weights are read only if something must be measured."""

    def __init__(self, source: Model | Run, step: int | None = None) -> None:
        self._source = source
        self.run = source.run if isinstance(source, Model) else source
        self.step = source.step if isinstance(source, Model) else step

    @functools.cached_property
    def loaded(self) -> Model:
        source = self._source
        return source if isinstance(source, Model) else load_checkpoint(source, self.step)

    @functools.cached_property
    def weights(self) -> str | None:
        """Their hash, or None if the checkpoint has been removed."""
        if isinstance(self._source, Model):
            return weights_id(self._source)
        if self.step is None or self.step not in self._source.steps:
            return None
        return stored_weights_id(self._source, self.step)

    @functools.cached_property
    def settings(self) -> dict[str, str | list[str]]:
        """What decides a result besides the weights, and can change within one store."""
        settings: dict[str, str | list[str]] = {}
        if not self.run:
            settings["model"] = _design_of(self.loaded)
        elif code := self.run.code_in_use():
            settings["model_code"] = code
        if isinstance(self._source, Model) and self._source.interventions:
            settings["interventions"] = interventions_id(self._source.interventions)
        return settings

    @functools.cached_property
    def untrained_id(self) -> str:
        """Equal for models whose untrained networks have the same weights and read text alike."""
        return digest_of([weights_id(untrained_model(self.loaded)), _design_of(self.loaded)])

    def hash_of_own(self, kind: str, reads_training_part: bool) -> str:
        """The hash of the text, trees or counts that a probe reads when none are named."""
        if not self.run or kind == "files":  # a probe's default files are part of its code
            return "none"
        fingerprint = self.run.record["dataset"]["fingerprint"]
        if reads_training_part:
            return WHOLE_DATASET + fingerprint
        return dataset_hashes(self.run).get(kind, PART_OF_DATASET + fingerprint)


def _design_of(model: Model) -> str:
    """A hash of all but the weights that decides how a model reads a text."""
    objective, tokenizer = model.objective, model.tokenizer
    classes = [type(model.family), type(objective)]
    code = [source_hash(cls) for cls in classes if not is_shipped(cls)]
    keys = {name: getattr(objective, name) for name in objective.fields()}
    network = [model.architecture.as_record(), objective.name, keys, code, model.step_facts]
    roles = filter(tokenizer.has, ("start", "end", "pad", "mask", "unknown"))
    specials = {role: tokenizer.special(role) for role in roles}
    tokens = [tokenizer.fingerprint, specials, tokenizer.special_ids, tokenizer.own_frame]
    order = [model.reordering] if model.reordering else []
    return digest_of([network, tokens, model.trained_length, *order])


class Measurement:
    """A probe with its data and settings, to be run on any model.

    Args:
        probe: What to run.
        request: Names its data, which is hashed here, so that a wrong path is found early.
        options: Further arguments of its `measure`. Those that it does not take are dropped.
        control: Whether to measure the controls that need a model, such as the untrained one.
    """

    def __init__(
        self, probe: Probe, request: Request, options: Mapping[str, Any], control: bool = False
    ) -> None:
        self.probe, self.request, self.control = probe, request, control
        self.options = {name: value for name, value in options.items() if _takes(probe, name)}
        optional = ["counts"] if _takes(probe, "counts") else []
        self._further = [kind for kind in probe.also_reads if request.names(kind, probe.name)]
        self._kinds = list(dict.fromkeys([*probe.needs, *self._further, *optional]))
        named = [kind for kind in self._kinds if request.names(kind, probe.name)]
        self._hashes = {kind: request.hash_for(kind, probe.name) for kind in named}

    def inputs(self, model: LazyModel) -> Inputs:
        probe, data = self.probe, {}
        for kind in self._kinds:
            digest = self._hashes.get(kind) or model.hash_of_own(kind, probe.reads_training_part)
            data[kind if kind in (*probe.needs, *self._further) else OPTIONAL_COUNTS] = digest
        is_ours = is_shipped(type(probe))
        code = {"version": probe.version} if is_ours else {"source": source_hash(type(probe))}
        settings = {**self.options, **code, "control": self.control, **model.settings}
        if "pairs" in self._further:  # its `limit` counts something else
            settings["pairs_limit"] = self.request.limit or None
        return Inputs(model.weights, data, probe.name, plain(settings))

    def _untrained_id(self, model: LazyModel) -> str | None:
        """Equal for models whose untrained control is the same. None if it cannot be shared.

        What a user's probe does with its own `control` argument is unknown.
        """
        is_ours = is_shipped(type(self.probe))
        can_skip = _left_to_control(self.probe) or (is_ours and _takes(self.probe, "control"))
        if not (self.control and can_skip):
            return None
        if is_ours:
            return model.untrained_id
        # A user's probe may also read the parameters of the losses.
        return digest_of([model.untrained_id, untrained_model(model.loaded).loss_params])

    def run(self, model: LazyModel, earlier: Iterable[ProbeRecord] = ()) -> ProbeRecord:
        """Measures the model, and its untrained control unless an `earlier` result has the same."""
        probe, inputs, untrained = self.probe, self.inputs(model), self._untrained_id(model)
        wanted = untrained, inputs.series, inputs.data
        alike = (r for r in earlier if (r.untrained, r.series, r.inputs.data) == wanted)
        same_control = next(alike, None) if untrained else None
        control = self.control and same_control is None
        arguments = {"encoding": self.request.encoding, "control": control}
        for kind in self._kinds:
            name = kind if kind in ("counts", *self._further) else "data"
            arguments[name] = self.request.data_for(kind, probe.name)
        options = {name: value for name, value in arguments.items() if _takes(probe, name)}
        try:
            values = run_probe(probe, model.loaded, options | self.options, control)
        except MissingData as error:  # its advice names flags that only `eval` has
            advice = "To measure it on other data, use `syntaxjax eval`."
            raise UserError(f"{error.cause} {advice}") from None
        if values.get("failed"):  # of a probe with several parts
            raise UserError(f"{probe.name} failed: {values['failed']}")
        values = {key: value for key, value in values.items() if key not in ("model", "step")}
        if same_control:
            values = with_untrained(values, same_control.values)

        headline = probe.headline
        if headline and not headline.label:
            headline = headline._replace(label=f"{probe.name}: {headline.key}".replace("_", " "))
        has_untrained = any(key.startswith(f"{UNTRAINED}_") for key in values)
        return ProbeRecord(
            step=model.step,
            series=inputs.series,
            inputs=inputs,
            values=values,
            headline=headline,
            untrained=untrained if has_untrained else None,
            **declarations(probe),
        )


def select_measurements(
    request: Request,
    catalogue: Catalogue,
    dataset: Dataset | None,
    is_pretrained: bool,
    prefix: str = "--",
) -> list[Measurement]:
    """`all` leaves out the probes that have no data to read. A probe with files is always chosen.

    Args:
        request: What the user has named.
        catalogue: The probes that there are.
        dataset: The run's, whose held-out part stands in for text and trees that are not named.
        is_pretrained: Whether the model has seen more than that dataset, so that its counts are
            unknown.
        prefix: What a user puts before the name of some data: that of a flag, or of a config key.
    """
    require_positive(limit=request.sentences)
    probes, names = trackable(catalogue), list(request.probes)
    held_out = dataset.dev.counts if dataset else {"arcs": 0, "tokens": 0}
    in_run = {"treebank": held_out["arcs"], "text": held_out["tokens"], "counts": not is_pretrained}

    def lacking(name: str) -> list[str]:
        needs = probes[name].required_data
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
            where = f"{prefix}{absent[0]}{form}"
            raise UserError(f"The probe {name} needs data. Name it with {where}.")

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
        pairs=keys.pairs,
        tuning_pairs=tuning_pairs_of(keys.pairs_without),
        order=keys.pairs_order or None,
        columns=keys.pairs_columns,
        treebank=keys.treebank,
        text=keys.text,
        counts=keys.counts,
        files=files_by_probe(keys.files, catalogue),
    )
    dataset, is_pretrained = Dataset(config.data.path), bool(config.model.pretrained)
    try:
        measurements = select_measurements(request, catalogue, dataset, is_pretrained, "probes.")
    except UserError as error:  # the reader of pairs names flags
        raise UserError(re.sub(r"--(order|columns)\b", r"probes.pairs_\1", str(error))) from None

    def lines_for_log(model: Model) -> list[Result]:
        lazy = LazyModel(model)
        return [measurement.run(lazy).as_line() for measurement in measurements]

    return lines_for_log
