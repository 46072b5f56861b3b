"""Starting a run or a branch in a folder, or checking that the run there is this one."""

import dataclasses
import logging
from collections.abc import Collection
from pathlib import Path

import numpy as np

from syntaxjax.config.component import Role
from syntaxjax.config.keys import Config
from syntaxjax.config.source_hash import is_same_code
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer
from syntaxjax.errors import UserError
from syntaxjax.runs.record import Hardware, Identity, RunRecord, without_paths
from syntaxjax.runs.run import RECORD, Run, find_run
from syntaxjax.storage.folders import claim
from syntaxjax.storage.migrations.runs import UNKNOWN_SOURCE, last_hardware
from syntaxjax.storage.paths import PathLike, location, remove_folder, staged
from syntaxjax.storage.records import read_records, write_json, write_records
from syntaxjax.training import checkpoints, hosts
from syntaxjax.training.logs import METRICS

log = logging.getLogger(__name__)


def start_run(path: Path, record: RunRecord, dataset: Dataset, tokenizer: Tokenizer) -> Run:
    hosts.require_shared(path)
    _require_same_on_all_hosts(record)
    with hosts.together():
        if hosts.is_primary():
            claim(path, RECORD)
            components = record["config"]["components"]
            run = Run.open(path, components) if (path / RECORD).is_file() else None
            if run and has_trained(run):
                _resume(run, record, dataset)
            else:
                _start(path, record, dataset, tokenizer)
    return Run.open(path, record["config"]["components"])


def has_trained(run: Run) -> bool:
    """False if it stopped before its first checkpoint, or while it copied its parent's."""
    resumed = checkpoints.resumable_step(run.path)
    has_lost_its_weights = not run.steps and (run.path / "probes").exists()
    if resumed or has_lost_its_weights:
        return True
    inherited = [stage["until_step"] for stage in run.record["earlier_stages"]]
    is_branch = run.values["train.branch_from"] and resumed is None
    first_step = max(inherited, default=0) if is_branch else 0
    return max(run.steps, default=0) > first_step


def continued_run(config: Config, workdir: PathLike | None) -> Run | None:
    """The run whose steps this one goes on from: that in `workdir`, or else a branch's parent."""
    if workdir is not None and (location(workdir) / RECORD).is_file():
        run = Run.open(location(workdir), config.components)
        if has_trained(run):
            return run
    name = config.train.branch_from
    found = find_run(name, config.components) if name else None
    return found[0] if found else None


def changes_from(
    run: Run, record: RunRecord, roles: Collection[Role], ignoring: Collection[str] = ()
) -> list[str]:
    """In words, how the run that `record` describes would differ from `run`."""
    before, now = run.identity, Identity.of(record)
    descriptions = {c["name"]: c["description"] for c in record["components"]}
    # In a later run, a hash that gains a second part is that of edited code.
    is_of_first_release = run.record["versions"].get("syntaxjax", "").startswith("0.1.")
    for component in run.record["components"]:
        name, source = component["name"], component["source"]
        may_be_part = source and is_of_first_release and name in now.code
        is_same = bool(may_be_part and is_same_code(str(source), now.code[name].hash))
        if source == UNKNOWN_SOURCE and component["description"] == descriptions.get(name):
            log.warning("%s recorded only the name of its %s, which is the same.", run.path, name)
            is_same = True
        if is_same:
            before = dataclasses.replace(before, code={**before.code, name: now.code[name]})
    return before.changes(now, roles, ignoring)


def _require_same_on_all_hosts(record: RunRecord) -> None:
    identity = Identity.of(record)
    values = without_paths(identity.values)
    facts = {
        "dataset": identity.datasets,
        "config": [values, identity.code],
        "package versions": record["versions"],
        "precision": record["architecture"]["dtype"],
    }
    for name, value in facts.items():
        hosts.require_same(name, value)


def _start(path: Path, record: RunRecord, dataset: Dataset, tokenizer: Tokenizer) -> None:
    """What an earlier attempt left holds no training, so it is replaced."""
    parent, step = None, 0
    if origin := record["config"]["train"]["branch_from"]:
        parent, step = _checked_branch_point(origin, record)
        record["earlier_stages"] = parent.stages_until(step)
    record["hardware"] = _hardware(parent, step, record)
    for series in (checkpoints.RESUME, checkpoints.WEIGHTS):
        remove_folder(path / series)
    write_json(path / RECORD, record)
    with staged(path) as folder:
        tokenizer.save(folder / "tokenizer")
        np.save(folder / "token_counts.npy", dataset.token_counts)
    if parent:
        _copy_history(parent, step, path)


def _resume(run: Run, record: RunRecord, dataset: Dataset) -> None:
    if changes := changes_from(run, record, (Role.FIXED, Role.BRANCH)):
        raise UserError(
            f"{run.path} was trained with {', '.join(changes)}. Restore that, or use a new folder."
        )
    # Reading it refuses one that was replaced. The run's tokenizer/ is not written again.
    record["tokenizer"] = run.tokenizer.record
    step = checkpoints.resumable_step(run.path)
    if step is None:
        raise UserError(f"{run.path} has weights but no state in resume/. Train in a new folder.")
    old, new = run.config.train.steps, record["config"]["train"]["steps"]
    if new < step:
        raise UserError(f"{run.path} is at step {step}, past train.steps={new}. Use a new folder.")
    if new == old == step:
        run.point_to(dataset)
        run.amend({name: record["config"][name] for name in ("eval", "probes")})
        return
    record["earlier_stages"] = run.record["earlier_stages"]
    record["hardware"] = _hardware(run, step, record)
    record["origins"] = {**record["origins"], **run.record["origins"]}
    if changes_from(run, record, [Role.RESUME]) or record["versions"] != run.record["versions"]:
        record["earlier_stages"] = run.stages_until(step)
    if new != old:
        log.warning(
            f"train.steps was {old} and is now {new}. Schedules that are fractions of the run "
            f"change from step {step} on, so this will differ from a run that was {new} steps long "
            "from the start."
        )
    write_json(run.path / RECORD, record)


def _hardware(earlier: Run | None, step: int, record: RunRecord) -> list[Hardware]:
    """That of an earlier run up to `step`, and from there on that of `record`, if it differs."""
    past = earlier.record["hardware"] if earlier else []
    past = [entry for entry in past if entry["from_step"] < step]
    if past and past[-1] == last_hardware(record, past[-1]["from_step"]):
        return past
    return [*past, last_hardware(record, step)]


def branch_point(name: str) -> tuple[Run, int] | None:
    """The run that `train.branch_from` names and the step, by default its last."""
    parent, step = find_run(name) or (None, None)
    if parent is None:
        return None
    return parent, (checkpoints.resumable_step(parent.path) or 0) if step is None else step


def _checked_branch_point(name: str, record: RunRecord) -> tuple[Run, int]:
    parent, step = branch_point(name) or (None, 0)
    if parent is None:
        raise UserError(
            "train.branch_from must be RUN or RUN/checkpoints/STEP, but there is no run at "
            f"{name}. Train the run to branch from first, or correct the path."
        )
    saved = checkpoints.saved_steps(parent.path / checkpoints.RESUME)
    if step not in saved:
        raise UserError(
            f"{parent.path} kept the optimiser's state at steps {saved}, not at {step}. Branch "
            f"from one of those, or train it with checkpoint.keep_state=({step},)."
        )
    if step >= record["config"]["train"]["steps"]:
        raise UserError(
            f"train.steps counts from the start of {parent.path}, so must exceed {step}."
        )
    changes = changes_from(parent, record, [Role.FIXED], ignoring=["train.branch_from"])
    earlier = parent.record["loss_shapes"]
    changes += [
        f"parameters of other shapes in {loss}"
        for loss, shapes in record["loss_shapes"].items()
        if earlier.get(loss, shapes) != shapes
    ]
    if changes:
        raise UserError(
            f"{parent.path} was trained with {', '.join(changes)}. A branch may change only the "
            "losses and the rate."
        )
    return parent, step


def _copy_history(parent: Run, step: int, path: Path) -> None:
    """A branch is a copy of its parent's past, from which it then simply resumes."""
    lines = read_records(parent.path / METRICS)
    write_records(path / METRICS, (line for line in lines if line["step"] <= step))
    folders = [f"{checkpoints.WEIGHTS}/{n}" for n in parent.steps if n <= step]
    for folder in (*folders, f"{checkpoints.RESUME}/{step}"):
        checkpoints.copy_checkpoint(parent.path / folder, path / folder)
