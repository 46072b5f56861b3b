"""Whether the runs in a study's folder are those that its design asks for now."""

import jax
from ml_collections import ConfigDict

from syntaxjax.config.catalogue import References
from syntaxjax.config.component import Role
from syntaxjax.config.keys import Config
from syntaxjax.config.loading import flat_config
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.errors import UserError
from syntaxjax.runs.components import Components
from syntaxjax.runs.record import ORIGIN_KEYS, Identity, RunRecord
from syntaxjax.runs.resuming import changes_from, has_trained
from syntaxjax.runs.run import RECORD, Run
from syntaxjax.runs.setup import quiet, set_up_run
from syntaxjax.runs.train import new_record
from syntaxjax.storage.records import digest_of
from syntaxjax.storage.study_folder import Trial

#: Keys that name other folders. What is in those may change while the config stays the same.
_POINTERS = (*ORIGIN_KEYS, "step.denoising_path")


def stored_run(trial: Trial, components: References = ()) -> Run | None:
    return Run.open(trial.run, components) if (trial.run / RECORD).is_file() else None


def settings_digest(config: ConfigDict) -> str:
    """Of what decides what a run learns. Defaults are left out, so a new key changes nothing."""
    values = flat_config(config)
    datasets = {"dataset": Dataset(config.data.path).manifest["fingerprint"]}
    identity = Identity.of_parts(values, Components.of(values).records(), datasets, origins={})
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
    record = _record_of(Config.of(values), run)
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


def _record_of(config: Config, run: Run) -> RunRecord:
    """What the config would record if it started now, whatever devices this machine has."""
    devices = 1 if jax.process_count() == 1 else 0
    anywhere = {
        "train.devices": devices,
        "mesh.fsdp": 1,
        "mesh.tensor": 1,
        "model.attention": "plain",
    }
    config = config.replace(anywhere)
    with quiet():
        try:
            return new_record(set_up_run(config))
        except UserError:
            if not (run.steps and config.model.pretrained == run.values["model.pretrained"] != ""):
                raise
        # The model that it started from is gone. The run itself has the same shape.
        record = new_record(set_up_run(config.replace({"model.pretrained": str(run.path)})))
    record["config"]["model"]["pretrained"] = run.values["model.pretrained"]
    record["origins"].pop("model.pretrained")
    return record
