import itertools
import json
import shutil

import pytest
from support import SMALL, STEP, command, logged, write

import syntaxjax
from syntaxjax.cli.main import main
from syntaxjax.runs.validation import validate
from syntaxjax.studies import job, running
from syntaxjax.studies.design import load_design

SHIPPED = ("which_syntax", "smoothing", "sudden_drops", "step", "frequency_direction", "combined")
SHIPPED += ("impossible", "rearing", "hierarchy")
ARMS = {"plain": {}, "smooth": {"smoothing.kind": "syntactic"}}


@pytest.fixture
def unmeasured(monkeypatch):
    """Probes and the page have tests of their own."""
    monkeypatch.setattr(job, "measure_run", lambda *arguments: {})
    monkeypatch.setattr(running, "report", lambda *arguments, **options: {})


def design_for(dataset, **more):
    return {"arms": ARMS, "overrides": SMALL | {"data.path": str(dataset)}, "seeds": [0, 1]} | more


def statuses(folder):
    notes = sorted(folder.glob("*/seed_*.json"))
    return {f"{n.parent.name} {n.stem[5:]}": json.loads(n.read_text())["status"] for n in notes}


@pytest.mark.slow
def test_shards_divide_the_runs_and_a_failure_is_survived_and_retried(
    dataset, tmp_path, unmeasured, monkeypatch
):
    trained, train = [], job.train

    def fails_once(config, folder):
        trained.append(f"{folder.parent.name} {config.seed}")
        if len(trained) == 1:
            raise RuntimeError("out of memory")
        return train(config, folder)

    monkeypatch.setattr(job, "train", fails_once)
    design = design_for(dataset, seeds=[0], arms=ARMS | {"third": {"train.steps": 1}})
    first = syntaxjax.study(design, tmp_path / "a", shard="0/2")
    assert first["failed"] == [{"run": "plain, seed 0", "error": "RuntimeError: out of memory"}]
    assert statuses(tmp_path / "a") == {"plain 0": "failed", "third 0": "finished"}
    syntaxjax.study(design, tmp_path / "b", shard="1/2")
    shutil.copytree(tmp_path / "b", tmp_path / "a", dirs_exist_ok=True)
    assert syntaxjax.study(design, tmp_path / "a")["failed"] == []
    assert trained == ["plain 0", "third 0", "smooth 0", "plain 0"]
    assert set(statuses(tmp_path / "a").values()) == {"finished"}


def test_a_run_under_other_settings_does_not_pass_for_finished(dataset, tmp_path, unmeasured):
    design = design_for(dataset, seeds=[0], arms={"plain": {}})
    syntaxjax.study(design, tmp_path)
    losses = logged(tmp_path / "plain" / "seed_0")
    changed = syntaxjax.study(design, tmp_path, overrides={"optimizer.learning_rate": 0.5})
    assert "optimizer.learning_rate" in changed["failed"][0]["error"]
    assert syntaxjax.study(design, tmp_path)["failed"] == []
    assert logged(tmp_path / "plain" / "seed_0") == losses


@pytest.mark.parametrize(("name", "scale"), [*itertools.product(SHIPPED, ("laptop", "paper"))])
def test_a_shipped_study_has_valid_and_distinct_arms(name, scale):
    design = load_design(f"{name}:{scale}").with_overrides({"data.path": "d", "probes.pairs": "p"})
    if search := design.search:
        design = design.with_keys({arm: search.candidates(arm)[0] for arm in search.arms})
    configs = [design.config_of(arm, 0) for arm in design.arms]
    for config in configs:
        validate(config)
    arms = zip(configs, map(design.derivation_of, design.arms), strict=True)
    assert len({f"{config.to_json()} {data}" for config, data in arms}) == len(configs) >= 4


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        ({"arms": {}}, "", "arms must be like"),
        ({"arms": {"../up": {}}}, "", "cannot name a folder"),
        ({"arms": {"a": {}, "A": {}}}, "", "more than case"),
        ({"arms": {"a": {}, "b": {"smoothing.kynd": "none"}}}, "", "smoothing.kind"),
        ({"arm": {}}, "", "arms"),
        ({}, "--arms plain,smoth", "smooth"),
        ({}, "--config.seed=3", "--seeds"),
        ({}, "--seeds 1,1", "seed"),
        ({}, "--shard 2/2", "shard"),
        ({}, "--pairs nowhere", "nowhere"),
        ({"finetune": {"rte": {"data": "glue"}}}, "", "--tasks"),
    ],
)
def test_a_mistake_is_named_before_any_training(dataset, tmp_path, capsys, change, flags, message):
    file = write(tmp_path / "s.py", f"def get_study(): return {design_for(dataset, **change)!r}")
    assert main(["study", f"--design={file}", f"--out={tmp_path / 'out'}", *flags.split()]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_t5_study_reports_its_fine_tuned_score(dataset, tmp_path, capsys):
    rows = write(tmp_path / "tasks" / "rows.tsv", "source\ttarget\nthe dog\tdog\na cat\tcat\n")
    test = write(rows.with_name("test.tsv"), "source\ttarget\na dog\tdog\nthe cat\tcat\n")
    task = {"data": rows.name, "test": test.name, "epochs": 1, "max_tokens": 8}
    design = design_for(dataset, config="step:tiny", seeds=[0], limit=2, finetune={"nouns": task})
    design |= {"arms": {"step": STEP}}
    file = write(tmp_path / "s.py", f"def get_study(): return {design!r}")
    flags = "--design", file, "--out", tmp_path / "out", "--tasks", rows.parent
    result = command(capsys, "study", *flags)
    tuned = json.loads(next((tmp_path / "out").rglob("nouns/results.json")).read_text())
    assert result["summary"][0]["measure"].startswith("Fine-tuned on nouns")
    assert result["summary"][0]["mean"] == 100 * tuned["score"]
    assert (
        "Fine-tuning on nouns took 1 epoch of all the training examples, in batches of 16 at a "
        "learning rate of 0.0001." in result["methods"]
    )
    shutil.rmtree(next((tmp_path / "out").rglob("tuned_at_*")))
    again = syntaxjax.report(tmp_path / "out", out=tmp_path / "again")
    assert "fine-tuning on nouns are no longer stored" in again["methods"]
    assert (tmp_path / "out" / "report" / "tables" / "lookup_heads.csv").is_file()
