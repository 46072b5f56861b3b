"""Training, in tokens a second. Ours is the real loop, and its rate is the one that it logs."""

import argparse
import contextlib
import dataclasses
import functools
import queue
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
from ml_collections import ConfigDict

import syntaxjax
from benchmarks import machine
from benchmarks.timing import Contender, Facts, Measurement, race, ratio, timed
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.hardware.compilation import costliest_step, peak_bytes, planned, step_flops
from syntaxjax.models.batch import HostBatch
from syntaxjax.runs.setup import set_up_run
from syntaxjax.runs.train import pretrain
from syntaxjax.runs.validation import validate
from syntaxjax.storage.records import read_records
from syntaxjax.training.logs import LogLine

SMOOTHING: dict[str, str | float] = {"smoothing.kind": "syntactic"}
BOTH = SMOOTHING | {"attention_penalty.weight": 0.064}
T5 = {
    "model.family": "t5",
    "model.layers": 4,
    "step.objective": "denoise",
    "step.alternate": "none",
    "step.denoising_length": 128,
}
DISTILBERT = {"model.family": "distilbert", "model.pre_norm": False, "model.norm_epsilon": 1e-12}
# transformers takes our mask for every block, so all are global. Both sides train with AdamW.
MODERNBERT = {"model.family": "modernbert", "modernbert.global_every": 1, "optimizer.kind": "adamw"}
_FUSED = {"model.attention": "fused", "model.attention_dropout": 0.0}
OURS, OURS_SMOOTHING, OURS_BOTH = "ours, plain", "ours, smoothing", "ours, both losses"
_LOSSES = {OURS: {}, OURS_SMOOTHING: SMOOTHING, OURS_BOTH: BOTH}
PEER, PAPERS, COMPILED = "PyTorch, plain", "PyTorch, the papers' way", ", torch.compile"


class Work(NamedTuple):
    config: str
    kind: str
    settings: dict[str, str | float]
    contenders: tuple[str, ...]
    on_cpu: bool = True


def _rows(count: int, length: int) -> dict[str, int]:
    """An accelerator gets 32 times the rows, which at length 128 is the smoothing paper's batch."""
    rows = count if machine.on_cpu() else 32 * count
    return {"data.batch_size": rows, "data.sequence_length": length}


def _watched(config: str, dataset: str, settings: dict[str, str | float]) -> ConfigDict:
    """An endless run, which logs and pauses after each round's steps."""
    steps = 25 if config.endswith(("tiny", "laptop")) or not machine.on_cpu() else 3
    keys = settings | {"data.path": dataset, "train.devices": 1, "train.steps": 10**6}
    keys |= {"train.log_every": steps, "probes.every": steps, "eval.tokens": 1}
    keys |= {"probes.names": "weight_norm", "eval.every": 0, "checkpoint.every": 0}
    return syntaxjax.load_config(config, keys)


def works() -> dict[str, Work]:
    text = {"data.context": "document"}
    everyone, small = (OURS, OURS_BOTH, PEER, PAPERS), _rows(16, 128) | text
    gated = small | MODERNBERT | {"model.feedforward": 1408}
    return {
        "mlm": Work("mlm:small", "masked", small, everyone),
        "mlm_losses": Work("mlm:small", "masked", small, (OURS, OURS_BOTH)),
        "mlm_512": Work("mlm:small", "masked", _rows(4, 512) | text, (OURS, OURS_BOTH)),
        "laptop_smoothing": Work("laptop", "causal", _rows(32, 64), (OURS, OURS_SMOOTHING)),
        "causal": Work("causal:small", "causal", small, (OURS, PEER)),
        "causal_tiny": Work("causal:tiny", "causal", _rows(32, 64), (OURS, PEER)),
        "llama": Work("llama:small", "causal", small, (OURS, PEER)),
        "gpt_neox": Work(
            "causal:small", "causal", small | {"model.family": "gpt_neox"}, (OURS, PEER)
        ),
        "modernbert": Work("mlm:small", "masked", gated, (OURS, PEER)),
        "distilbert": Work("mlm:small", "masked", small | DISTILBERT, (OURS, PEER)),
        "hybrid": Work("mlm:small", "hybrid", gated | {"objective": "hybrid"}, (OURS, PEER)),
        "t5": Work("mlm:small", "t5", _rows(16, 128) | T5, (OURS, PEER)),
        "fused": Work("mlm:small", "masked", _rows(4, 512) | text | _FUSED, everyone, on_cpu=False),
        "bert_base": Work("mlm:base", "masked", _rows(8, 128) | text, (OURS, PEER), on_cpu=False),
    }


@dataclasses.dataclass
class _PausedRun:
    """`train` in a thread, which waits after each round's steps until it is asked for more."""

    config: ConfigDict
    folder: Path

    def __post_init__(self) -> None:
        self._go, self._done = queue.Queue[bool](), queue.Queue[BaseException | None]()
        self._thread = threading.Thread(target=self._train, daemon=True)

    def _train(self) -> None:
        try:
            pretrain(set_up_run(validate(self.config)), self.folder, probe=self._pause)
        except BaseException as error:  # for the main thread to raise
            self._done.put(error)

    def _pause(self, model: syntaxjax.Model) -> list[LogLine]:
        if model.step:
            self._done.put(None)
            if not self._go.get():
                raise KeyboardInterrupt
        return []

    def round(self) -> float:
        self._go.put(True) if self._thread.is_alive() else self._thread.start()
        if error := self._done.get():
            raise error
        return read_records(self.folder / "metrics.jsonl")[-1]["tokens_per_second"]

    def close(self) -> None:
        if self._thread.is_alive():
            self._go.put(False)
            self._thread.join()


def _ours(config: ConfigDict, folder: Path, stack: contextlib.ExitStack) -> Contender:
    def facts() -> Facts:
        with planned(config, jax.devices()[:1]) as setup:
            trainer, step = setup.trainer, costliest_step(setup)
            compiled = trainer.trace(step).lower().compile()
            flops = step_flops(trainer, step) / tokens_in(trainer.task.pipeline.batch(0))
        return {"peak_bytes": peak_bytes(compiled), "flops_per_token": flops}

    return Contender(
        stack.enter_context(contextlib.closing(_PausedRun(config, folder))).round, facts
    )


def tokens_in(batch: HostBatch) -> int:
    return sum(int((batch[name] > 0).sum()) for name in batch if name.endswith("segments"))


def _peer(name: str, work: Work, config: ConfigDict, run: Path, device: str) -> Contender:
    """It starts from our run's first weights, and its batches are made and placed beforehand."""
    import torch

    from benchmarks import torch_training as peer

    with planned(config, jax.devices()[:1]) as setup:
        arrays = list(map(setup.trainer.task.pipeline.batch, range(config.train.log_every)))
    batches = [peer.tensors(batch, device) for batch in arrays]
    loss = getattr(peer, f"{work.kind}_loss")
    if papers := name.startswith(PAPERS):
        settings = config.smoothing.alpha, config.smoothing.temperature
        targets = peer.dense_targets(Dataset(config.data.path).pos_counts, *settings).to(device)
        loss = peer.papers_loss(targets, BOTH["attention_penalty.weight"])
    made: list[Any] = []

    def train(count: int | None = None) -> None:
        if not made:
            folder = syntaxjax.export(run / "checkpoints" / "0", run.with_name(name))[0]
            model = peer.load(work.kind, folder, device, attention_maps=papers)
            made.extend([model, peer.updater(model, loss, device, name.endswith(COMPILED))])
        for batch in batches[:count]:
            made[1](batch)
        if device == "cuda":
            torch.cuda.synchronize()

    def facts() -> Facts:
        used = peer.peak_bytes(made[0], lambda: train(1), device)
        return {"peak_bytes": used + (targets.nbytes if papers else 0)}

    return Contender(timed(train, sum(map(tokens_in, arrays))), facts)


@contextlib.contextmanager
def _contenders(work: Work, dataset: str, compiled: bool) -> Iterator[dict[str, Contender]]:
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        found = {}
        for name in work.contenders:
            config = _watched(work.config, dataset, work.settings | _LOSSES.get(name, {}))
            if name in _LOSSES:
                found[name] = _ours(config, Path(scratch, name), stack)
            elif device := machine.peer_device():
                for each in (name, name + COMPILED)[: 1 + compiled]:
                    found[each] = _peer(each, work, config, Path(scratch, OURS), device)
        yield found


def measure(work: Work, dataset: str, rounds: int, compiled: bool) -> Measurement:
    with _contenders(work, dataset, compiled) as contenders:
        contenders["matmul"] = machine.matmul_contender()
        if device := machine.peer_device():
            contenders["PyTorch's matmul"] = machine.peer_matmul_contender(device)
        results = race(contenders, rounds)
    for name in results.keys() & _LOSSES.keys():
        share = ratio(results, name, "matmul")["median"] * results[name]["flops_per_token"]
        results[name]["share_of_matmul_rate"] = share
    pairs = [(OURS_BOTH, PAPERS), (OURS_BOTH, PAPERS + COMPILED), (OURS_BOTH, OURS)]
    pairs += [(OURS_SMOOTHING, OURS), (OURS, PEER), (OURS, PEER + COMPILED)]
    return {
        "unit": "tokens/s",
        "settings": {"config": work.config} | work.settings,
        "matmul_flops_per_second": {
            name: results.pop(name)["median"] for name in list(results) if name.endswith("matmul")
        },
        "contenders": results,
        "ratios": {
            f"{a} / {b}": ratio(results, a, b) for a, b in pairs if {a, b} <= results.keys()
        },
    }


def laptop_recipe(dataset: str, rounds: int) -> Measurement:
    """What the steps of a whole run of `laptop` cost, beside those of `mlm:tiny` with smoothing."""
    runs = {"laptop": {}, "mlm:tiny": {"smoothing.kind": "syntactic"}}
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:

        def contender(name: str) -> Contender:
            whole = syntaxjax.load_config(name)
            tokens = whole.train.steps * whole.data.batch_size * whole.data.sequence_length
            rate = _ours(_watched(name, dataset, runs[name]), Path(scratch, name), stack).round
            return Contender(lambda: tokens / rate())

        results = race({name: contender(name) for name in runs}, rounds)
    ratios = {"laptop / mlm:tiny": ratio(results, *runs)}
    return {"unit": "seconds", "contenders": results, "ratios": ratios}


def rows(flags: argparse.Namespace, folder: Path) -> dict[str, Callable[[], Measurement]]:
    data, rounds = flags.dataset, flags.rounds
    by_name: dict[str, Callable[[], Measurement]] = {
        name: functools.partial(measure, work, data, rounds, flags.torch_compile)
        for name, work in works().items()
        if work.on_cpu or not machine.on_cpu()
    }
    return by_name | {"laptop": functools.partial(laptop_recipe, data, rounds)}
