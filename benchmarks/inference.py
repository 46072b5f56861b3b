"""Scoring, attention UAS and decoding. The answers are compared, as well as the speed."""

import argparse
import contextlib
import functools
import io
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import syntaxjax
from benchmarks import machine
from benchmarks.timing import Contender, Measurement, race, ratio, timed
from syntaxjax.cli.main import main
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.corpus.readers.treebank import format_sentence, read_treebank
from syntaxjax.eval_data.minimal_pairs.reader import PairFiles
from syntaxjax.storage.records import write_records

_PEER_BATCHES = (4, 16, 64) if machine.on_cpu() else (64, 256, 1024)


def rows(flags: argparse.Namespace, folder: Path) -> dict[str, Callable[[], Measurement]]:
    data, blimp, rounds = flags.dataset, flags.blimp, flags.rounds
    small = functools.cache(functools.partial(small_model, data, folder))
    laptop = functools.cache(functools.partial(laptop_model, data, folder))
    scale = 1 if machine.on_cpu() else 10
    by_name = {"uas": lambda: uas(small("mlm"), data, 1000 * scale, folder, rounds)}
    if blimp:
        by_name["scoring"] = lambda: scoring(small("mlm"), blimp, 2 * scale, rounds)
        by_name["scoring_causal"] = lambda: scoring(small("causal"), blimp, 20 * scale, rounds)
        by_name["all_blimp"] = lambda: all_blimp(laptop(), blimp, rounds)
        by_name["many_paradigms"] = lambda: many_paradigms(laptop(), blimp, folder, rounds)
    if blimp and flags.bert:
        by_name["scoring_bert"] = lambda: scoring(flags.bert, blimp, scale, rounds)
    if blimp and flags.t5:
        by_name["decoding"] = lambda: decoding(flags.t5, blimp, 128 * scale, rounds)
    return by_name


def laptop_model(dataset: str, folder: Path) -> str:
    """A run of the `laptop` recipe, after one step."""
    settings = {"data.path": dataset, "eval.tokens": 1, "train.steps": 1, "train.devices": 1}
    return syntaxjax.train(syntaxjax.load_config("laptop", settings), folder / "laptop run").name


def small_model(dataset: str, folder: Path, objective: str) -> str:
    """An exported 8 x 256 model. It is untrained, which makes it no faster."""
    settings = {"data.path": dataset, "data.context": "document", "eval.tokens": 1}
    settings |= {"train.steps": 1, "train.devices": 1, "data.batch_size": 1}
    config = syntaxjax.load_config(f"{objective}:small", settings)
    model = syntaxjax.train(config, folder / f"{objective} run")
    return str(syntaxjax.export(model, folder / f"{objective} model")[0])


def _compare(
    ours: Callable[[], Any],
    peer: Callable[[str], Callable[[int], Any]],
    items: int,
    rounds: int,
    agreement: Callable[[Any, Any], Measurement],
) -> Measurement:
    """The peer, a function of its batch size, races at the size that was fastest in a trial."""
    contenders = {"ours": Contender(timed(ours, items))}
    if not (device := machine.peer_device()):
        return {"unit": "sentences/s", "contenders": race(contenders, rounds), "ratios": {}}
    theirs = peer(device)
    answers = theirs(_PEER_BATCHES[1])
    size = max(_PEER_BATCHES, key=lambda n: timed(functools.partial(theirs, n), items)())
    rate = timed(functools.partial(theirs, size), items)
    results = race(contenders | {"peer": Contender(rate, lambda: {"batch_size": size})}, rounds)
    facts, ratios = agreement(ours(), answers), {"ours / peer": ratio(results, "ours", "peer")}
    return {
        "unit": "sentences/s",
        "sentences": items,
        "contenders": results,
        "ratios": ratios,
    } | facts


def scoring(name: str, blimp: str, per_paradigm: int, rounds: int) -> Measurement:
    pairs = [tuple(pair[:2]) for pair in PairFiles(blimp, per_paradigm)]
    sentences, model = [text for pair in pairs for text in pair], syntaxjax.load_model(name)

    def ours() -> np.ndarray:
        return syntaxjax.score_pairs(model, pairs)[["good_score", "bad_score"]].to_numpy().ravel()

    def peer(device: str) -> Callable[[int], Any]:
        from benchmarks.torch_inference import minicons_scorer

        return functools.partial(minicons_scorer(name, device, model.objective.causal), sentences)

    return _compare(
        ours,
        peer,
        len(sentences),
        rounds,
        lambda ours, theirs: {"largest_difference": float(np.abs(np.subtract(ours, theirs)).max())},
    )


def _eval_pairs(model: str, pairs: str | Path) -> Callable[[], float]:
    """The seconds of the command, from reading the model to printing the tables."""

    def seconds() -> float:
        start = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            status = main(["eval", "pairs", f"--model={model}", f"--data={pairs}"])
        if status:
            raise RuntimeError(f"`eval pairs` failed on {pairs}.")
        return time.perf_counter() - start

    return seconds


def all_blimp(name: str, blimp: str, rounds: int) -> Measurement:
    """Against the time that the model's matmuls would take at the rate of one large product.

    Those are counted for every token of every sentence, as if no two sentences started alike.
    """
    model = syntaxjax.load_model(name)
    texts = [text for pair in PairFiles(blimp) for text in pair[:2]]
    tokens = sum(map(len, model.tokenizer.encode(texts)))
    matrices = jax.tree.leaves([model.params["body"]["blocks"], model.params["output"]])
    flops = 2 * tokens * sum(matrix.size for matrix in matrices if matrix.ndim == 2)
    matmul = machine.matmul_contender()
    sides = {
        "eval pairs": Contender(_eval_pairs(name, blimp)),
        "matmuls alone": Contender(lambda: flops / matmul.round()),
    }
    results = race(sides, rounds)
    ratios = {"eval pairs / matmuls alone": ratio(results, *sides)}
    return {"unit": "seconds", "sentences": len(texts), "contenders": results, "ratios": ratios}


def many_paradigms(name: str, blimp: str, folder: Path, rounds: int) -> Measurement:
    """10,000 pairs against 1,000, where each pair is a paradigm and a phenomenon of its own."""
    pairs, sides = list(PairFiles(blimp, 150)), {}
    for count in (10_000, 1000):
        file, chosen = folder / f"{count} paradigms.jsonl", pairs[:10_000][:: 10_000 // count]
        lines = [{"good": x.good, "bad": x.bad, "paradigm": f"p{n}"} for n, x in enumerate(chosen)]
        write_records(file, lines)
        sides[f"{count:,} paradigms"] = Contender(_eval_pairs(name, file))
    results = race(sides, rounds)
    ratios = {" / ".join(sides): ratio(results, *sides)}
    return {"unit": "seconds", "contenders": results, "ratios": ratios}


def uas(name: str, dataset: str, count: int, folder: Path, rounds: int) -> Measurement:
    model, file = syntaxjax.load_model(name), folder / "trees.conllu"
    short = (s for s in Dataset(dataset).dev if s.has_tree and len(s.text) < 120)
    file.write_text("".join(map(format_sentence, itertools.islice(short, count))), "utf-8")

    def peer(device: str) -> Callable[[int], Any]:
        from benchmarks.torch_inference import uas_scorer

        score = uas_scorer(name, device)
        return lambda size: score(list(read_treebank(file)), size)

    return _compare(
        lambda: syntaxjax.attention_uas(model, file)["in_sample_uas"],
        peer,
        len(list(read_treebank(file))),
        rounds,
        lambda ours, theirs: {"largest_difference": abs(ours - theirs)},
    )


def decoding(name: str, blimp: str, count: int, rounds: int) -> Measurement:
    pairs = itertools.islice(PairFiles(blimp, 1 + count // 60), count)
    texts = [f"translate English to German: {pair.good}" for pair in pairs]
    model, most = syntaxjax.load_model(name), 256

    def peer(device: str) -> Callable[[int], Any]:
        from benchmarks.torch_inference import greedy_decoder

        return functools.partial(greedy_decoder(name, device, most), texts)

    return _compare(
        lambda: syntaxjax.generate(model, texts, max_tokens=most),
        peer,
        len(texts),
        rounds,
        lambda ours, theirs: {"outputs_that_differ": sum(map(str.__ne__, ours, theirs))},
    )
