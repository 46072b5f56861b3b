"""Scoring, attention UAS and decoding. The answers are compared, as well as the speed."""

import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import syntaxjax
from benchmarks import machine
from benchmarks.timing import Contender, Measurement, race, ratio, timed
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.corpus.readers.treebank import format_sentence, read_treebank
from syntaxjax.eval_data.minimal_pairs.reader import PairFiles

_PEER_BATCHES = (4, 16, 64) if machine.on_cpu() else (64, 256, 1024)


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


def uas(name: str, dataset: str, count: int, folder: Path, rounds: int) -> Measurement:
    model, file = syntaxjax.load_model(name), folder / "trees.conllu"
    short = (s for s in Dataset(dataset).dev if s.has_tree and len(s.text) < 120)
    file.write_text("".join(map(format_sentence, itertools.islice(short, count))), "utf-8")

    def peer(device: str) -> Callable[[int], Any]:
        from benchmarks.torch_inference import uas_scorer

        score = uas_scorer(name, device)
        return lambda size: score(list(read_treebank(file)), size)

    return _compare(
        lambda: syntaxjax.attention_uas(model, file)["uas"],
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
