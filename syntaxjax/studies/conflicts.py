"""Whether the runs in a study's folder are those that its design asks for now."""

from typing import Any

import jax
from ml_collections import ConfigDict

from syntaxjax.config.catalogue import References
from syntaxjax.config.fields import Role
from syntaxjax.config.loading import completed, flat_config, override
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.errors import UserError
from syntaxjax.evaluation.study_folder import Trial
from syntaxjax.runs.components import Components
from syntaxjax.runs.identity import ORIGIN_KEYS, Identity
from syntaxjax.runs.resuming import changes_from, has_trained
from syntaxjax.runs.run import RECORD, Run
from syntaxjax.runs.setup import quiet
from syntaxjax.runs.train import prepare_run
from syntaxjax.storage.records import digest_of

#: Keys that name other folders. What is in those may change while the config stays the same.
_POINTERS = (*ORIGIN_KEYS, "step.denoising_path")


def stored_run(trial: Trial, components: References = ()) -> Run | None:
    return Run.open(trial.run, components) if (trial.run / RECORD).is_file() else None


def settings_digest(config: ConfigDict) -> str:
    """Of what decides what a run learns. Defaults are left out, so a new key changes nothing."""
    dataset = Dataset(config.data.path).manifest
    components = Components.of(flat_config(config)).records()
    identity = Identity.of(
        {"config": config.to_dict(), "components": components, "dataset": dataset}
    )
    return digest_of([identity.settings, config.train.branch_from])


def match_digest(config: ConfigDict, run: Run) -> str:
    """Noted once a run is found to be a config's, to spare the next command the whole check."""
    return digest_of([settings_digest(config), run.identity.settings])


def conflict(trial: Trial, config: ConfigDict) -> str | None:
    """Why the run in the trial's folder is not this config's, if it is not."""
    run = stored_run(trial)
    if run is None or not has_trained(run):
        return None
    values = flat_config(config)
    is_noted = trial.outcome().get("digest") == match_digest(config, run)
    if is_noted and not any(values[key] for key in _POINTERS):
        return None
    record = _record_of(config, run)
    changes = changes_from(run, record, (Role.FIXED, Role.BRANCH))
    # Going on for more steps would follow another schedule than the arms that start afresh.
    before, now = run.values["train.steps"], record["config"]["train"]["steps"]
    if before != now:
        changes.append(f"train.steps={before} (now {now})")
    if not changes:
        return None
    return (
        f"{run.path} was trained with {', '.join(changes)}. Restore that, give the arm "
        "another name, or use a new --out."
    )


def _record_of(config: ConfigDict, run: Run) -> dict[str, Any]:
    """What the config would record if it started now, whatever devices this machine has."""
    devices = 1 if jax.process_count() == 1 else 0
    anywhere = {
        "train.devices": devices,
        "mesh.fsdp": 1,
        "mesh.tensor": 1,
        "model.attention": "plain",
    }
    config = override(completed(config), anywhere)
    with quiet():
        try:
            return prepare_run(config).record
        except UserError:
            if not (run.steps and config.model.pretrained == run.values["model.pretrained"] != ""):
                raise
        # The model that it started from is gone. The run itself has the same shape.
        record = prepare_run(override(config, {"model.pretrained": run.path})).record
    record["config"]["model"]["pretrained"] = run.values["model.pretrained"]
    record["origins"].pop("model.pretrained")
    return record
