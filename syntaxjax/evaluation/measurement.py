"""Running any probe: on the data that it needs, with its control, and keyed by its inputs."""

import functools
import inspect
import json
from collections.abc import Mapping
from typing import Any

from syntaxjax.config.catalogue import is_shipped
from syntaxjax.config.source_hash import source_hash
from syntaxjax.config.user_code import explained
from syntaxjax.errors import UserError
from syntaxjax.evaluation.request import Request
from syntaxjax.probes.base import UNTRAINED, Probe
from syntaxjax.probes.records import METADATA_KEYS, ProbeRecord, dataset_hashes
from syntaxjax.probes.results import Result, result, with_untrained
from syntaxjax.runs.loading import (
    Model,
    load_checkpoint,
    stored_weights_id,
    untrained_model,
    weights_id,
)
from syntaxjax.runs.run import Run
from syntaxjax.storage.records import digest_of, plain
from syntaxjax.storage.results import OPTIONAL_COUNTS, Inputs, part_of_dataset, whole_dataset


def run_probe(probe: Probe, model: Model, options: Mapping[str, Any], control: bool) -> Result:
    """`control` adds the untrained model's headline, if that is declared and the probe lacks it."""
    with explained():
        values = _checked(probe, probe.measure(model, **options))
        headline = probe.headline
        if control and headline and _lacks_control(probe) and headline.control_key not in values:
            untrained = _checked(probe, probe.measure(untrained_model(model), **options))
            values[headline.control_key] = untrained[headline.key]
    return result(model, values)


def _takes(probe: Probe, argument: str) -> bool:
    return argument in inspect.signature(probe.measure).parameters


def _lacks_control(probe: Probe) -> bool:
    """Whether the probe leaves its untrained control to `run_probe`."""
    is_declared = probe.headline is not None and probe.headline.control == UNTRAINED
    return is_declared and not _takes(probe, "control")


def _checked(probe: Probe, given: Any) -> Result:
    if not isinstance(given, Mapping):
        raise UserError(f"The probe {probe.name} must return a dictionary of results.")
    values = plain(given)
    if taken := [key for key in METADATA_KEYS if key in values]:
        raise UserError(f"The probe {probe.name} returns the key {taken[0]}. Rename it.")
    if probe.headline and not isinstance(values.get(probe.headline.key, ""), int | float | None):
        raise UserError(
            f"The probe {probe.name} must return its headline, {probe.headline.key}, as a number."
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
        if self.run:
            return {"model_code": code} if (code := self.run.code_in_use()) else {}
        model = self.loaded  # the same published weights may come in another class
        design = [model.architecture.as_record(), model.objective.describe()]
        return {"model": digest_of([*design, model.tokenizer.fingerprint, model.trained_length])}

    @functools.cached_property
    def untrained_id(self) -> str:
        """Equal for models whose untrained networks have the same weights and read text alike."""
        twin = untrained_model(self.loaded)
        objective = {name: getattr(twin.objective, name) for name in twin.objective.fields()}
        design = [twin.architecture.as_record(), twin.objective.name, objective, twin.step_facts]
        reading = [twin.tokenizer.fingerprint, twin.trained_length]
        return digest_of([weights_id(twin), design, reading])

    @functools.cached_property
    def untrained_id_with_losses(self) -> str:
        """The same with the parameters of its losses, which a user's probe may read."""
        return digest_of([self.untrained_id, untrained_model(self.loaded).loss_params])

    def hash_of_own(self, kind: str, reads_training_part: bool) -> str:
        """The hash of the text, trees or counts that a probe reads when none are named."""
        if not self.run:
            return "none"
        fingerprint = self.run.record["dataset"]["fingerprint"]
        if reads_training_part:
            return whole_dataset(fingerprint)
        return self._dataset_hashes.get(kind, part_of_dataset(fingerprint))

    @functools.cached_property
    def _dataset_hashes(self) -> dict[str, str]:
        return dataset_hashes(self.run) if self.run else {}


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
        self._kinds = list(dict.fromkeys([*probe.needs, *optional]))
        named = [kind for kind in self._kinds if request.names(kind, probe.name)]
        self._hashes = {kind: request.hash_for(kind, probe.name) for kind in named}

    def inputs(self, model: LazyModel) -> Inputs:
        probe, data = self.probe, {}
        for kind in self._kinds:
            digest = self._hashes.get(kind) or model.hash_of_own(kind, probe.reads_training_part)
            data[kind if kind in probe.needs else OPTIONAL_COUNTS] = digest
        is_ours = is_shipped(type(probe))
        code = {"version": probe.version} if is_ours else {"source": source_hash(type(probe))}
        settings = {**self.options, **code, "control": self.control, **model.settings}
        return Inputs(model.weights, data, probe.name, plain(settings))

    def untrained_id(self, model: LazyModel) -> str | None:
        """Equal for models whose untrained control is the same. None if it cannot be shared.

        What a user's probe does with its own `control` argument is unknown.
        """
        is_ours = is_shipped(type(self.probe))
        can_skip = _lacks_control(self.probe) or (is_ours and _takes(self.probe, "control"))
        if not (self.control and can_skip):
            return None
        return model.untrained_id if is_ours else model.untrained_id_with_losses

    def run(self, model: LazyModel, same_control: ProbeRecord | None = None) -> ProbeRecord:
        """Measures the model. `same_control` is a result whose untrained values hold for it too."""
        probe, loaded = self.probe, model.loaded
        control = self.control and same_control is None
        arguments = {"encoding": self.request.encoding, "control": control}
        for kind in self._kinds:
            name = "counts" if kind == "counts" else "data"
            arguments[name] = self.request.data_for(kind, probe.name)
        options = {name: value for name, value in arguments.items() if _takes(probe, name)}
        values = run_probe(probe, loaded, options | self.options, control)
        if values.get("failed"):  # of a probe with several parts
            raise UserError(f"{probe.name} failed: {values['failed']}")
        values = {key: value for key, value in values.items() if key not in ("model", "step")}
        if same_control:
            values = with_untrained(values, same_control.values)

        headline, inputs = probe.headline, self.inputs(model)
        if headline and not headline.label:
            headline = headline._replace(label=f"{probe.name}: {headline.key}".replace("_", " "))
        has_untrained = any(key.startswith(f"{UNTRAINED}_") for key in values)
        return ProbeRecord(
            step=model.step,
            series=inputs.series,
            inputs=inputs,
            values=values,
            headline=headline,
            comparable=probe.comparable,
            may_differ=probe.may_differ,
            has_verdict=probe.has_verdict,
            rank=probe.rank,
            untrained=self.untrained_id(model) if has_untrained else None,
        )
