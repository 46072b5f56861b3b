"""What fine-tuning would run on an accelerator. It is lowered, and not run."""

import copy
from types import SimpleNamespace

import pytest
from support import SENTENCES

import syntaxjax
from syntaxjax.finetuning import classification, seeds, seq2seq

LABELLED = [{"text": text, "label": "ab"[n % 2]} for n, text in enumerate(SENTENCES)]
PAIRS = [{"source": text, "target": text} for text in SENTENCES]


class Captured(Exception):
    pass


@pytest.fixture
def trainer_on(monkeypatch):
    """The trainer that a fine-tuning makes, if this machine's CPUs are taken for other devices."""
    on_cpu = seeds.local_mesh()

    def capture(trainer, *_, **__):
        raise Captured(trainer)

    def trainer_on(platform, finetune, capability="9.0"):
        mesh = copy.copy(on_cpu)
        mesh.platform = platform
        mesh.device = SimpleNamespace(platform=platform, compute_capability=capability)
        for module in (classification, seq2seq, seeds):
            monkeypatch.setattr(module, "local_mesh", lambda: mesh)
        for module in (classification, seq2seq):
            monkeypatch.setattr(module, "fit", capture)
        with pytest.raises(Captured) as captured:
            finetune()
        return captured.value.args[0]

    return trainer_on


def assert_takes_the_accelerators_path(trainer, platform):
    text = trainer.trace(0).lower(lowering_platforms=(platform,)).as_text()
    assert any("dot_general" in line and "xbf16>" in line for line in text.splitlines())
    assert trainer.updates_per_call == 10 and not trainer.task.architecture.on_cpu


def test_a_classifier_on_a_gpu_and_then_on_other_hardware(masked, trainer_on, tmp_path):
    def into(name):
        return lambda: syntaxjax.finetune(masked, LABELLED[:3], tmp_path / name, dev=LABELLED)

    assert_takes_the_accelerators_path(trainer_on("gpu", into("a")), "cuda")
    assert trainer_on("gpu", into("a"), capability="7.5").task.architecture.dtype == "bfloat16"
    assert trainer_on("gpu", into("b"), capability="7.5").task.architecture.dtype == "float32"


def test_a_t5_on_a_tpu(step, trainer_on, tmp_path):
    trainer = trainer_on(
        "tpu", lambda: syntaxjax.finetune_seq2seq(step, PAIRS[:4], tmp_path, test=PAIRS)
    )
    assert_takes_the_accelerators_path(trainer, "tpu")
    segments = trainer.batch(0)["segments"]
    assert segments[0].any() and not segments[1:].any()  # one pass
