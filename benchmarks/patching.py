"""Activation patching of every layer and word, beside a loop of hooks in PyTorch."""

import argparse
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import syntaxjax
from benchmarks import machine
from benchmarks.timing import Contender, Measurement, race, ratio, timed
from syntaxjax.eval_data.patching.reader import read_tasks
from syntaxjax.storage.records import read_records

_Row = tuple[str, str, str, str]  # base, source, base_next and source_next


def rows(flags: argparse.Namespace, folder: Path) -> dict[str, Callable[[], Measurement]]:
    if not flags.pythia:
        return {}
    return {"patching": lambda: patching(flags.pythia, 100, folder, flags.rounds)}


def patching(name: str, count: int, folder: Path, rounds: int) -> Measurement:
    """On the shipped agreement items. Both sides start from text, and have the model loaded."""
    (task,) = read_tasks(None, (), "utf-8").tasks
    items = [
        (base.text, source.text, base.next_word.strip(), source.next_word.strip())
        for _, base, source in task.items[:count]
    ]
    model, file = syntaxjax.load_model(name), folder / "patches.jsonl"
    answers = {}

    def ours() -> None:
        table: Any = items
        syntaxjax.activation_patching(model, table, items=file, control=False)

    contenders = {"ours": Contender(timed(ours, count))}
    if not (device := machine.peer_device()):
        return {"unit": "items/s", "contenders": race(contenders, rounds), "ratios": {}}
    sweep = hooks_loop(name, device)
    contenders["peer"] = Contender(timed(lambda: answers.update(peer=sweep(items)), count))
    results = race(contenders, rounds)
    differences = [line["log_odds"] for line in read_records(file)] - answers["peer"].ravel()
    return {
        "unit": "items/s",
        "contenders": results,
        "ratios": {"ours / peer": ratio(results, "ours", "peer")},
        "largest_difference": float(np.abs(differences).max()),
    }


def hooks_loop(name: str, device: str) -> Callable[[Sequence[_Row]], np.ndarray]:
    """Gives [items, layers, words] log odds of a GPT-NeoX, for next words of one token.

    It runs the model once for each layer and word. All items are in one batch, and only their last
    positions go through the output table.
    """
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    body, head = model.to(device).eval().base_model, model.get_output_embeddings()
    readers = [*body.layers, body.final_layer_norm]  # of each layer of the residual stream

    def encoded(texts: Sequence[str]) -> tuple[torch.Tensor, torch.Tensor]:
        """[N, T] ids, padded on the right, and [N, words] each word's last token."""
        ids, ends = [], []
        for first, *rest in map(str.split, texts):
            words = tokenizer([first, *(f" {word}" for word in rest)], add_special_tokens=False)
            ids.append(torch.tensor([tokenizer.bos_token_id, *itertools.chain(*words.input_ids)]))
            ends.append(np.cumsum(list(map(len, words.input_ids))))
        padded = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True)
        return padded.to(device), torch.tensor(np.array(ends), device=device)

    @torch.inference_mode()
    def sweep(items: Sequence[_Row]) -> np.ndarray:
        bases, sources, *next_words = zip(*items, strict=True)
        (base, base_ends), (source, source_ends) = encoded(bases), encoded(sources)
        base_next, source_next = (
            [token for word in words for token in tokenizer.encode(f" {word}")]
            for words in next_words
        )
        every, states = torch.arange(len(items)), []

        def score() -> torch.Tensor:
            logits = head(body(base, use_cache=False).last_hidden_state[every, base_ends[:, -1]])
            return logits[every, source_next] - logits[every, base_next]

        hooks = [x.register_forward_pre_hook(lambda _, xs: states.append(xs[0])) for x in readers]
        body(source, use_cache=False)
        for hook in hooks:
            hook.remove()
        before, effects = score(), []
        for layer, word in np.ndindex(len(readers), base_ends.shape[1]):

            def patch(_: Any, xs: Any, layer: int = layer, word: int = word) -> Any:
                x = xs[0].clone()
                x[every, base_ends[:, word]] = states[layer][every, source_ends[:, word]]
                return x, *xs[1:]

            with readers[layer].register_forward_pre_hook(patch):
                effects.append(score() - before)
        return torch.stack(effects, 1).reshape(len(items), len(readers), -1).cpu().numpy()

    return sweep
