"""Under-trained tokens, by the indicators of Land and Bartolo (2024)."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from syntaxjax.errors import UserError
from syntaxjax.inference.batches import map_rows
from syntaxjax.inference.hidden_states import embedding_tables, ordinary_ids, unit_rows
from syntaxjax.inference.interventions import note_on_weights
from syntaxjax.inference.questions import score_at
from syntaxjax.inference.text import knows_its_counts, token_counts
from syntaxjax.probes.base import Headline, Probe
from syntaxjax.probes.plots import ArmResults
from syntaxjax.probes.results import Result, result
from syntaxjax.probes.table_formats import Table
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
    # A token that the main dataset lacks may have been trained in another.
    has_counts = knows_its_counts(model) and not (model.run and model.run.other_datasets)
    counts = token_counts(model, None) if has_counts else None
    name, indicator, reference = _indicator(model, counts)
    ordinary = np.setdiff1d(ordinary_ids(model), tokenizer.never_used_ids)
    reachable = np.array([i for i in ordinary.tolist() if tokenizer.is_reachable(i)], int)
    ranked = reachable[np.argsort(indicator[reachable], kind="stable")]

    def described(token: int) -> dict[str, float | str]:
        entry = {"id": token, "token": tokenizer.piece(token), "indicator": indicator[token]}
        return entry if counts is None else entry | {"count": counts[token]}

    suspects = ranked[: math.ceil(share * len(ranked))].tolist()
    candidates = list(map(described, suspects))
    values = {
        "indicator": name,
        "reference_tokens": reference,
        "median_indicator": np.median(indicator[reachable]),
        "lowest_indicator": indicator[ranked[0]],
        "tokens_ranked": len(ranked),
        "tokens_set_aside": tokenizer.size - len(ranked),
    }
    if verify:
        typical = ranked[len(ranked) // 2 :][:50].tolist()
        repeats = _repeat_probabilities(model, suspects + typical)
        control = float(np.median([repeats[token] for token in typical]))
        for token, entry in zip(suspects, candidates, strict=True):
            entry["repeat_probability"] = repeats[token]
            entry["verdict"] = _verdict(repeats[token], control)
        values["confirmed"] = sum(entry["verdict"] == "confirmed" for entry in candidates)
        values["typical_repeat_probability"] = control
    else:
        values |= note_on_weights(model)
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


def _repeat_probabilities(model: Model, ids: list[int]) -> dict[int, float]:
    """By token, the highest over the prompts."""
    best = dict.fromkeys(ids, 0.0)
    prompts = [[part.ids for part in model.tokenizer.encode(parts)] for parts in _REPEAT_PROMPTS]

    def row(token: int, parts: list[list[int]]) -> dict[str, int | list[int]]:
        tokens = [model.tokenizer.special("start"), *(i for part in parts for i in (*part, token))]
        tokens = tokens[:-1][-model.trained_length :]
        return {"tokens": tokens, "at": len(tokens) - 1, "label": token}

    rows = ((token, row(token, parts)) for token in list(best) for parts in prompts)
    for token, log_probability in map_rows(score_at, model, rows):
        best[token] = max(best[token], math.exp(log_probability))
    return best


def _verdict(probability: float, typical: float) -> str:
    """A model that cannot repeat mid-ranked tokens either confirms nothing."""
    if probability > _REJECTED_ABOVE:
        return "rejected"
    is_confirmed = probability < _CONFIRMED_BELOW and typical > _REJECTED_ABOVE
    return "confirmed" if is_confirmed else "unclear"


class Undertrained(Probe):
    """The least trained tokens."""

    name = "undertrained"
    measure = staticmethod(undertrained_tokens)
    headline = Headline(
        key="lowest_indicator", label="Indicator of the least trained token", control=""
    )
    has_verdict = False
    suits_t5 = False
    rank = 52
    version = 2
    section = "Frequency and anisotropy"

    def figures(self, arms: Sequence[ArmResults]) -> Iterator[Table]:
        rows = []
        for arm in arms:
            median = arm.first["median_indicator"]
            for row in arm.first["candidates"][:_LISTED_TOKENS]:
                rows.append([arm.name, row["token"], row.get("count"), row["indicator"], median])
        caption = (
            "The tokens that look least trained, in each arm's first seed. The indicator is the "
            "distance to unused tokens or, with untied embeddings, the input row's norm."
        )
        yield Table("undertrained", caption, ["Arm", "Token", "Count", "Indicator", "Median"], rows)
