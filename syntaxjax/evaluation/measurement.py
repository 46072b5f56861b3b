"""Running any probe: on the data that it needs, with its control, and keyed by its inputs."""

import dataclasses
import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from syntaxjax.config.catalogue import is_shipped
from syntaxjax.config.source_hash import source_hash
from syntaxjax.config.user_code import explained
from syntaxjax.corpus.readers.contents import hash_of_files
from syntaxjax.corpus.readers.files import FileName
from syntaxjax.corpus.readers.passages import named_paths
from syntaxjax.errors import UserError
from syntaxjax.probes.base import UNTRAINED, Probe
from syntaxjax.probes.results import Result, declared_of, result
from syntaxjax.runs.loading import Model, untrained_model, weights_id
from syntaxjax.runs.run import Run
from syntaxjax.storage.records import digest_of, plain
from syntaxjax.storage.results import Inputs

_RESERVED = ("probe", "series", "inputs", "headline")


def run_probe(probe: Probe, model: Model, options: Mapping[str, Any], control: bool) -> Result:
    """`control` adds the untrained model's headline, if that is declared and the probe lacks it."""
    with explained():
        values = _checked(probe, probe.measure(model, **options))
        headline = probe.headline
        is_ours_to_add = headline and headline.control == UNTRAINED and not takes(probe, "control")
        if headline and control and is_ours_to_add and headline.control_key not in values:
            untrained = _checked(probe, probe.measure(untrained_model(model), **options))
            values[headline.control_key] = untrained[headline.key]
    return result(model, values)


def takes(probe: Probe, argument: str) -> bool:
    return argument in inspect.signature(probe.measure).parameters


def _checked(probe: Probe, given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise UserError(f"The probe {probe.name} must return a dictionary of results.")
    values = plain(given)
    if taken := [key for key in _RESERVED if key in values]:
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


@dataclasses.dataclass(frozen=True)
class Measurement:
    """A probe with its data and settings, to be run on any model."""

    probe: Probe
    options: Mapping[str, Any]  # arguments of its `measure`, other than data
    data: Mapping[str, Any]  # by kind; a kind that is absent is the run's own
    hashes: Mapping[str, str]  # of `data`
    control: bool = False

    def with_files(self, path: str | None) -> "Measurement":
        if path is None:
            return self
        hashes = {**self.hashes, "files": hash_of_files(Path(path))}
        return dataclasses.replace(self, data={**self.data, "files": path}, hashes=hashes)

    def inputs(self, of: Run | Model, weights: str | None) -> Inputs:
        run = of.run if isinstance(of, Model) else of
        own = f"of the dataset {run.record['dataset']['fingerprint']}" if run else "none"
        data = {kind: self.hashes.get(kind, own) for kind in self._kinds}
        probe = type(self.probe)
        code = {"version": probe.version} if is_shipped(probe) else {"source": source_hash(probe)}
        settings = {**self._arguments, **code, "control": self.control}
        settings.pop("encoding", None)  # the hashes are of the text, once it is decoded
        if model_code := run and run.code_in_use():
            settings["model_code"] = model_code
        if isinstance(of, Model) and not run:  # the same weights may come in another class
            reading = of.architecture.as_record(), of.objective.describe(), of.tokenizer.fingerprint
            settings["model"] = digest_of([*reading, of.trained_length])
        return Inputs(weights, data, probe.name, settings)

    def __call__(self, model: Model) -> dict[str, Any]:
        """The result, as a line for a log or for `Results`."""
        options = dict(self._arguments)
        for kind in self._kinds:
            argument = "counts" if kind == "counts" else "data"
            if takes(self.probe, argument):
                options[argument] = _marked(kind, self.data.get(kind))
        if takes(self.probe, "control"):
            options["control"] = self.control
        values = run_probe(self.probe, model, options, self.control)
        if values.get("failed"):  # of a probe with several parts; a failure is never stored
            raise UserError(f"{self.probe.name} failed: {values['failed']}")
        del values["model"]
        labels = self.inputs(model, weights_id(model)).labels()
        return {"step": model.step, **labels, **declared_of(self.probe), **values}

    @property
    def _arguments(self) -> dict[str, Any]:
        return {name: value for name, value in self.options.items() if takes(self.probe, name)}

    @property
    def _kinds(self) -> list[str]:
        optional = ["counts"] if takes(self.probe, "counts") else []
        return list(dict.fromkeys([*self.probe.needs, *optional]))


def _marked(kind: str, data: Any) -> Any:
    """Paths as `eval` gives them, so that a probe cannot score one as a sentence."""
    paths = [] if data is None or kind == "pairs" else named_paths(data)
    return list(map(FileName, paths)) or data
