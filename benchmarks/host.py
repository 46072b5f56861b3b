"""The input pipeline, and whole commands: start-up, `prepare` and a BabyLM-sized `train`."""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

import syntaxjax
from benchmarks import machine
from benchmarks.timing import Contender, Measurement, children_cpu_seconds, race, ratio, timed
from benchmarks.training import tokens_in
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.corpus.readers.treebank import format_sentence
from syntaxjax.hardware.compilation import planned
from syntaxjax.storage.records import read_records

_COMMAND = (sys.executable, "-m", "syntaxjax")
_PREPARED_WORDS = 200_000
_TREEBANK_WORDS = 400_000
#: The least that another program would do: read the trees, tokenize, and find each word's piece.
_PEER = """
import sys, conllu, tokenizers
tokenizer = tokenizers.Tokenizer.from_file(sys.argv[2])
for tree in conllu.parse_incr(open(sys.argv[1], encoding="utf-8")):
    text, start = tree.metadata["text"], 0
    encoding = tokenizer.encode(text, add_special_tokens=False)
    for word in tree:
        start = max(start, text.find(word["form"], start))
        encoding.char_to_token(start)
"""


def rows(flags: argparse.Namespace, folder: Path) -> dict[str, Callable[[], Any]]:
    data, rounds = flags.dataset, flags.rounds
    by_name: dict[str, Callable[[], Any]] = {}
    if machine.peer_device() == "cuda":  # a second process cannot share a TPU
        by_name["ten_epochs"] = lambda: ten_epochs(data, folder)
    return by_name | {
        "pipeline": lambda: pipeline(data, rounds),
        "start_up": lambda: start_up(rounds),
        "prepare": lambda: preparing(data, folder, min(rounds, 2)),
        "prepare_trees": lambda: preparing_trees(data, folder, min(rounds, 3)),
    }


def pipeline(dataset: str, rounds: int) -> Measurement:
    """Batches of `mlm:small`, masked and with arcs, in one thread."""
    config = syntaxjax.load_config("mlm:small", {"data.path": dataset})
    with planned(config, jax.devices()[:1]) as setup:
        input_pipeline: Any = setup.trainer.task.pipeline
    steps = itertools.count()

    def rate() -> float:
        start = time.perf_counter()
        batches = map(input_pipeline.batch, itertools.islice(steps, 100))
        tokens = sum(map(tokens_in, batches))
        return tokens / (time.perf_counter() - start)

    results = race({"ours": Contender(rate)}, rounds)
    padding = input_pipeline.rows.summary["padding"]
    return {"unit": "tokens/s", "contenders": results, "padding": padding}


def start_up(rounds: int) -> Measurement:
    ask = timed(lambda: subprocess.run([*_COMMAND, "--help"], capture_output=True, check=True), 1)
    results = race({"--help": Contender(ask)}, rounds)
    return {"unit": "runs/s", "contenders": results, "seconds": 1 / results["--help"]["median"]}


def ten_epochs(dataset: str, folder: Path) -> dict[str, float | None]:
    """100M words on `mlm:small` as shipped, once, from the command to its exit, with no cache."""
    run, settings = folder / "ten epochs", {"data.path": dataset, "train.words": 100_000_000}
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    start = time.perf_counter()
    subprocess.run(
        [*_COMMAND, "train", "--config=mlm:small", f"--workdir={run}", *flags],
        env=os.environ | {"JAX_COMPILATION_CACHE_DIR": str(folder / "empty cache")},
        stdout=subprocess.DEVNULL,
        check=True,
    )
    seconds, records = time.perf_counter() - start, read_records(run / "metrics.jsonl")
    lines = [each for each in records if "tokens_per_second" in each]
    rate = statistics.median(each["tokens_per_second"] for each in lines)
    facts = {key: lines[-1][key] for key in ("step", "words_seen", "tokens_seen")}
    last = records[-1].get("dev_cross_entropy")
    return {"seconds": seconds, "tokens_per_second": rate, **facts, "dev_cross_entropy": last}


def preparing(dataset: str, folder: Path, rounds: int) -> Measurement:
    """The dataset's own text again, unparsed, with its tokenizer and one worker."""
    names = (folder / f"prepared {number}" for number in itertools.count())

    def contender(wanted: int) -> Contender:
        texts, words, peaks = [], 0, []
        for sentence in itertools.cycle(Dataset(dataset).train):
            texts.append(sentence.text)
            if (words := words + len(sentence.text.split())) >= wanted:
                break
        (file := folder / f"{wanted}.txt").write_text("\n".join(texts), "utf-8")

        def prepare() -> None:
            flags = "--input", file, "--tokenizer", dataset, "--workers", "1", "--out", next(names)
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            process = subprocess.Popen([*_COMMAND, "prepare", *flags], **quiet)
            status = Path(f"/proc/{process.pid}/status")
            while process.poll() is None:
                peaks.extend(_high_water_mark(status))
                time.sleep(0.05)
            if process.returncode:
                raise RuntimeError(f"prepare failed on {file}.")

        return Contender(
            timed(prepare, words), lambda: {"words": words, "peak_bytes": max(peaks, default=None)}
        )

    sizes = {"once": _PREPARED_WORDS, "ten times": 10 * _PREPARED_WORDS}
    results = race({name: contender(size) for name, size in sizes.items()}, rounds)
    ratios = {"ten times / once": ratio(results, "ten times", "once")}
    return {"unit": "words/s", "contenders": results, "ratios": ratios}


def preparing_trees(dataset: str, folder: Path, rounds: int) -> Measurement:
    """The dataset's trees as CoNLL-U, with its tokenizer, beside `conllu` and `tokenizers`.

    The times are of whole commands, with their workers.
    """
    blocks, words = [], 0
    for sentence in itertools.cycle(Dataset(dataset).train):
        blocks.append(format_sentence(sentence))
        if (words := words + max(1, len(sentence.words))) >= _TREEBANK_WORDS:
            break
    (file := folder / "trees.conllu").write_text("".join(blocks), "utf-8")
    names = (folder / f"prepared trees {number}" for number in itertools.count())
    cores_busy: dict[int, list[float]] = {}

    def words_per_cpu_second(command: list[Any], workers: int | None = None) -> float:
        start, used = time.perf_counter(), children_cpu_seconds()
        subprocess.run(command, capture_output=True, check=True)
        used = children_cpu_seconds() - used
        if workers:
            cores_busy.setdefault(workers, []).append(used / (time.perf_counter() - start))
        return words / used

    def ours(workers: int) -> Contender:
        flags = "--input", file, "--tokenizer", dataset, "--workers", str(workers), "--out"
        return Contender(
            lambda: words_per_cpu_second([*_COMMAND, "prepare", *flags, next(names)], workers)
        )

    peer = [sys.executable, "-c", _PEER, file, Path(dataset, "tokenizer", "tokenizer.json")]
    contenders = {"one worker": ours(1), "two workers": ours(2)}
    results = race(contenders | {"peer": Contender(lambda: words_per_cpu_second(peer))}, rounds)
    ratios = {f"{name} / peer": ratio(results, name, "peer") for name in contenders}
    unit = "words per CPU second"
    return {"unit": unit, "contenders": results, "ratios": ratios, "cores_busy": cores_busy}


def _high_water_mark(status: Path) -> list[int]:
    """Linux's. `getrusage` would give this large process's, which a child inherits."""
    lines = status.read_text().splitlines() if status.exists() else []
    return [1024 * int(line.split()[1]) for line in lines if line.startswith("VmHWM")]
