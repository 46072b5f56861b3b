"""The floor of the held-out loss: what a model that knows no context gets on the same targets.

Shape letters: N targets, V tokens.
"""

from collections.abc import Iterable

import numpy as np

from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer
from syntaxjax.models.batch import HostBatch

#: In place of the token that a model sees where its target stands.
_HIDDEN = -1


def unigram_losses(
    batches: Iterable[HostBatch],
    counts: np.ndarray,
    tokenizer: Tokenizer,
    causal: bool,
    predicts_next: bool,
) -> dict[str, float]:
    """`dev_unigram_loss`, weighted as the held-out loss is, and that of any masked rows alone.

    `counts` are those of the training text. The two flags are the objective's.
    """
    mask = tokenizer.special("mask") if tokenizer.has("mask") else _HIDDEN
    by_batch = [_targets(batch, mask, causal, predicts_next) for batch in batches]
    labels, shown, weights, is_causal = map(np.concatenate, zip(*by_batch, strict=True))
    if not len(labels):
        return {}
    probabilities = _smoothed(np.pad(counts, (0, max(0, tokenizer.size - len(counts)))))
    end = tokenizer.special("end") if tokenizer.has("end") else None
    losses = np.zeros(len(labels))
    for kind in (is_causal, ~is_causal):
        if kind.any():
            losses[kind] = _losses(labels[kind], shown[kind], probabilities, end)
    floors = {"dev_unigram_loss": float(np.average(losses, weights=weights))}
    if is_causal.any() and not is_causal.all():
        floors["dev_masked_unigram_loss"] = float(losses[~is_causal].mean())
    return floors


def _targets(
    batch: HostBatch, mask: int, causal: bool, predicts_next: bool
) -> tuple[np.ndarray, ...]:
    """[N] each: the label, the token shown in its place, its weight, and if its row is causal."""
    tokens = batch["tokens"]
    row, slot = np.nonzero(batch["labels"] >= 0)
    position = (batch["scored"][row, slot] if "scored" in batch else slot) + predicts_next
    shown = tokens[row, np.minimum(position, tokens.shape[1] - 1)]
    is_causal = batch.get("causal", np.full(len(tokens), causal))[row] > 0
    shown = np.where(is_causal | (shown == mask), _HIDDEN, shown)
    weights = batch.get("row_weights", np.ones(len(tokens)))[row]
    return batch["labels"][row, slot], shown, weights, is_causal


def _smoothed(counts_V: np.ndarray) -> np.ndarray:
    """Witten-Bell: (count + seen / V) / (tokens + seen), where `seen` tokens have a count.

    Adding one would give most of the mass to unseen tokens, if a large vocabulary has little text.
    """
    smoothed = counts_V + np.count_nonzero(counts_V) / len(counts_V)
    return smoothed / smoothed.sum()


def _losses(
    labels_N: np.ndarray, shown_N: np.ndarray, probabilities_V: np.ndarray, end: int | None
) -> np.ndarray:
    """[N] in nats."""
    prior = probabilities_V
    if end is not None:  # the text's counts lack it, so it gets its share of the targets
        share = np.mean(labels_N == end)
        prior = (1 - share) * prior
        prior[end] += share
    probabilities = prior[labels_N]

    # Copying a target that was left unchanged needs no context either. By Bayes' rule,
    # P(label | shown) is proportional to P(label) P(shown | label).
    if (is_shown := shown_N != _HIDDEN).any():
        shown, is_same = shown_N[is_shown], (shown_N == labels_N)[is_shown]
        kept = is_same.mean()
        replaced = (1 - kept) / (len(prior) - 1)
        evidence = kept * prior[shown] + replaced * (1 - prior[shown])
        probabilities[is_shown] *= np.where(is_same, kept, replaced) / evidence
    return -np.log(probabilities)
