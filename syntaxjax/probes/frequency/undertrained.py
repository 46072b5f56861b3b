"""Under-trained tokens, by the indicators of Land and Bartolo (2024)."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from syntaxjax.errors import UserError
from syntaxjax.inference.batches import map_rows
from syntaxjax.inference.embeddings import embedding_tables, ordinary_ids, unit_rows
from syntaxjax.inference.scoring import score_at
from syntaxjax.inference.text import knows_its_counts, token_counts
from syntaxjax.probes.base import Headline, Probe
from syntaxjax.probes.reporting.exhibits import ArmResults, Table
from syntaxjax.probes.results import Result, result
from syntaxjax.runs.loading import Model, ModelLike, load_model

# The token goes between the parts, and is to be predicted after the last.
_REPEAT_PROMPTS = (
    ("Say this word:", "\nHere it is again:", "\nAnd once more:"),
    ("A list of one word, repeated:", ",", ",", ",", ",", ",", ","),
    ("", " means", " and", " means"),
)
_LISTED_TOKENS = 5
_CONFIRMED_BELOW, _REJECTED_ABOVE = 0.001, 0.1


def undertrained_tokens(model: ModelLike, *, share: float = 0.02, verify: bool = False) -> Result:
    """The `share` of the vocabulary that looks least trained, most suspect first.

    An untied model's tokens are ranked by the norm of their input row. A tied model's are ranked
    by the cosine distance to the mean row of tokens that text never has. Read these against
    `median_indicator`. Special tokens, and those that no text is split into, are set aside.
    `verify` prompts a causal model to repeat each candidate.

    Args:
        model: A run, `RUN/checkpoints/STEP`, or a Hugging Face name or folder.
        share: The share of the vocabulary to list.
        verify: Ask a causal model to repeat each candidate.
    """
    if not 0 < share <= 1:
        raise UserError(f"share must be above 0 and at most 1, not {share}.")
    model = load_model(model)
    if verify and not model.objective.causal:
        raise UserError("Only a causal model can be asked to repeat a token. Drop --verify.")
    tokenizer = model.tokenizer
    counts = token_counts(model, None) if knows_its_counts(model) else None
    name, indicator, reference = _indicator(model, counts)
    ordinary = np.setdiff1d(ordinary_ids(model), tokenizer.never_used_ids)
    reachable = np.array([i for i in ordinary.tolist() if tokenizer.is_reachable(i)], int)
    ranked = reachable[np.argsort(indicator[reachable], kind="stable")]

    def described(token: int) -> dict[str, Any]:
        entry = {"id": token, "token": tokenizer.piece(token), "indicator": indicator[token]}
        return entry if counts is None else entry | {"count": counts[token]}

    candidates = [described(i) for i in ranked[: math.ceil(share * len(ranked))].tolist()]
    values = {
        "indicator": name,
        "reference_tokens": reference,
        "median_indicator": np.median(indicator[reachable]),
        "lowest_indicator": indicator[ranked[0]],
        "tokens_ranked": len(ranked),
        "tokens_set_aside": tokenizer.size - len(ranked),
    }
    if verify:
        values |= _verify(model, candidates, typical=ranked[len(ranked) // 2 :][:50].tolist())
    specials = list(map(described, tokenizer.special_ids))
    return result(model, values | {"special_tokens": specials, "candidates": candidates})


def _indicator(model: Model, counts: np.ndarray | None) -> tuple[str, np.ndarray, int]:
    """Its name, its [V] values, and the number of unused tokens that it is measured from."""
    tables = embedding_tables(model)
    if "input" in tables:
        return "input_norm", np.linalg.norm(tables["input"], axis=1), 0
    unused = model.tokenizer.never_used_ids
    if not unused and counts is not None:
        unused = [token for token in ordinary_ids(model).tolist() if not counts[token]]
    if not unused:
        raise UserError(f"{model.name} has no token that is known to be unused, to compare with.")
    distances = 1 - unit_rows(tables["tied"]) @ unit_rows(tables["tied"][unused].mean(axis=0))
    return "cosine_distance_to_unused", distances, len(unused)


def _verify(model: Model, candidates: list[dict[str, Any]], typical: list[int]) -> dict[str, Any]:
    """Adds verdicts. A model that cannot repeat mid-ranked tokens either confirms nothing."""
    best = dict.fromkeys([entry["id"] for entry in candidates] + typical, 0.0)
    prompts = [[part.ids for part in model.tokenizer.encode(parts)] for parts in _REPEAT_PROMPTS]

    def row(token: int, parts: list[list[int]]) -> dict[str, Any]:
        tokens = [model.tokenizer.special("start"), *(i for part in parts for i in (*part, token))]
        tokens = tokens[:-1][-model.architecture.max_positions :]
        return {"tokens": tokens, "at": len(tokens) - 1, "label": token}

    rows = ((token, row(token, parts)) for token in list(best) for parts in prompts)
    for token, log_probability in map_rows(score_at, model, rows):
        best[token] = max(best[token], math.exp(log_probability))
    control = np.median([best[token] for token in typical])
    for entry in candidates:
        probability = entry["repeat_probability"] = best[entry["id"]]
        confirmed = probability < _CONFIRMED_BELOW and control > _REJECTED_ABOVE
        verdict = "confirmed" if confirmed else "unclear"
        entry["verdict"] = "rejected" if probability > _REJECTED_ABOVE else verdict
    return {
        "confirmed": sum(entry["verdict"] == "confirmed" for entry in candidates),
        "typical_repeat_probability": control,
    }


class Undertrained(Probe):
    """The least trained tokens."""

    name = "undertrained"
    measure = staticmethod(undertrained_tokens)
    headline = Headline("lowest_indicator", "Indicator of the least trained token", control="")
    has_verdict = False
    rank = 52
    section = "Frequency and anisotropy"

    def suits(self, run_config: Mapping[str, Any], writes_text: bool) -> bool:
        return not writes_text

    def figures(self, arms: Sequence[ArmResults]) -> Iterator[Table]:
        rows = [
            [arm.name, each["token"], each.get("count"), each["indicator"], median]
            for arm in arms
            for median in [arm.first["median_indicator"]]
            for each in arm.first["candidates"][:_LISTED_TOKENS]
        ]
        caption = (
            "The tokens that look least trained, in each arm's first seed. The indicator is the "
            "distance to unused tokens or, with untied embeddings, the input row's norm."
        )
        yield Table("undertrained", caption, ["Arm", "Token", "Count", "Indicator", "Median"], rows)
