"""TreeReg (Nandi et al., 2024): hidden states are trained to split spans as the tree does.

A sentence's own brackets are used if it has them, and a node with more than two children branches
to the right. Otherwise they come from its dependency tree by one rule: a head first takes its
right dependents and then its left ones, each side from the nearest outwards.

Shape letters: B rows, T tokens, D width.
"""

from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from syntaxjax.config.component import field
from syntaxjax.errors import UserError
from syntaxjax.losses.base import LossInputs, LossTerm, Reads, WeightedLoss, Words
from syntaxjax.losses.checks import as_indices, one_if_valid, require_axes, require_shape
from syntaxjax.models.architecture import Params


class TreeReg(WeightedLoss):
    """The cross-entropy of each constituent's true split: its mean in a sentence, then overall."""

    name = "treereg"

    layer: int = field(-2, "The layer that is trained. 0 is the embeddings, and -1 the last.")
    share: float = field(
        0.25, "The share of its dimensions that is trained, from the first.", above=0, at_most=1
    )

    def describe(self) -> str:
        return f"TreeReg, weight {self.weight}, on {self.share:.0%} of layer {self.layer}."

    def reads(self) -> Reads:
        share = self.context.share_with_brackets
        words = ["shared_brackets"] if share > 0 else []
        words += ["depths", "distances"] if share < 1 else []
        return Reads(hidden=[self.layer], words=words)

    def needs(self) -> Collection[str]:
        return ["shared_brackets"] if self.context.share_with_brackets else self.reads().words

    def terms(self, params: Params, seen: LossInputs) -> LossTerm:
        hidden = seen.hidden[self.layer]
        states = hidden[..., : max(2, round(self.share * hidden.shape[2]))].astype(jnp.float32)
        return treereg_loss(states, binary_trees(seen.words, self.context.share_with_brackets))


class Brackets(NamedTuple):
    """A binary tree has one constituent for each gap between two words, which splits there.

    All are [B, T], with a constituent's entries at the first token after its gap.

    Args:
        is_split: True at those tokens. The other entries are not read.
        start: The position of the constituent's first token.
        end: One past that of its last token.
        sentence: The position of its sentence's first token.
    """

    is_split: jax.Array
    start: jax.Array
    end: jax.Array
    sentence: jax.Array


def binary_trees(words: Words, share_with_brackets: float) -> Brackets:
    """Each sentence's own brackets, or else those of its arcs. The share is the dataset's."""
    if share_with_brackets == 1:
        return own_brackets(words.ids, words.shared_brackets)
    derived = brackets(words.ids, words.depths, words.distances)
    if not share_with_brackets:
        return derived
    own, has_own = own_brackets(words.ids, words.shared_brackets), words.shared_brackets >= 0
    return jax.tree.map(lambda first, second: jnp.where(has_own, first, second), own, derived)


def own_brackets(word_ids_BT: jax.Array, shared_BT: jax.Array) -> Brackets:
    """A span splits at the gap that the fewest brackets hold, and of several at the leftmost."""
    length = word_ids_BT.shape[1]
    is_word, sentence = shared_BT >= 0, jnp.cumsum(shared_BT == 0, axis=1)
    in_tree = is_word[:, :, None] & is_word[:, None] & (sentence[:, :, None] == sentence[:, None])
    turn = jnp.where(shared_BT > 0, length * shared_BT + jnp.arange(length), -1)
    return _split_in_turn(word_ids_BT, in_tree, turn)


def brackets(word_ids_BT: jax.Array, depths_BT: jax.Array, distances_BTT: jax.Array) -> Brackets:
    """From arcs, as `Words` has them. Words that a row cuts off their root are left out.

    A span splits at the gap whose two words have the highest common ancestor. Of that ancestor's
    gaps, the outermost on its left comes first, and after those the outermost on its right. This
    gives a binary tree even where arcs cross.
    """
    length = word_ids_BT.shape[1]
    at = jnp.arange(length)
    is_before = at < at[:, None]  # [s, p]: p is before s
    in_tree = (distances_BTT >= 0) & (depths_BT >= 0)[:, :, None]
    previous = jnp.max(jnp.where(in_tree & is_before, at, -1), axis=2)
    is_split = previous >= 0

    from_previous = _rows_at(distances_BTT, previous)
    across = _diagonal(from_previous)[:, :, None]
    on_path = in_tree & (from_previous + distances_BTT == across)
    depths_on_path = jnp.where(on_path, depths_BT[:, None, :], length)
    ancestor, depth = depths_on_path.argmin(axis=2), depths_on_path.min(axis=2)
    turn = 2 * length * depth + jnp.where(at <= ancestor, at, 2 * length - 1 - at)
    return _split_in_turn(word_ids_BT, in_tree, jnp.where(is_split, turn, -1))


def _split_in_turn(word_ids_BT: jax.Array, in_tree: jax.Array, turn: jax.Array) -> Brackets:
    """`in_tree` [B, T, T] joins a tree's words. `turn` [B, T] ranks its gaps, and is else -1."""
    at = jnp.arange(word_ids_BT.shape[1])
    is_before = at < at[:, None]
    # A constituent reaches to the nearest gaps that were split before its own.
    is_edge = in_tree & (turn[:, None, :] < turn[:, :, None])
    start = jnp.max(jnp.where(is_edge & is_before, at, 0), axis=2)
    word_ends = jnp.max(jnp.where(word_ids_BT[:, None, :] == at[:, None], at + 1, 0), axis=2)
    sentence_end = jnp.max(jnp.where(in_tree, word_ends[:, None, :], 0), axis=2)
    end = jnp.min(jnp.where(is_edge & is_before.T, at, sentence_end[:, :, None]), axis=2)
    return Brackets(turn >= 0, start, end, in_tree.argmax(axis=2))


def treereg_loss(states: ArrayLike, brackets: Brackets) -> LossTerm:
    """The cross-entropy of each constituent's true split: its mean in a sentence, then overall.

    Let o(a, b) be the length of the part of h_b that is perpendicular to h_a, or 0 if a is outside
    the sentence. Splitting the tokens i..j after k scores o(i-1, k) + o(k, k+1) + o(k, j), and the
    softmax is over the gaps between words. The paper adds o(j, j+1), which is the same for every
    k. Constituents of two words have one possible split, and are left out.

    A constituent that does not hold its split raises a `UserError`; under `jit` it gives NaN.

    Args:
        states: [B, T, D] the hidden states h to train, such as a quarter of one layer's dimensions.
        brackets: Those of a batch of `TrainingBatches`, or your own `Brackets`.

    Returns:
        The sum over sentences of three words or more, and their number. Its `mean()` is the loss.
    """
    states_BTD = jnp.asarray(states, jnp.float32)
    require_axes("states", states_BTD, "BTD")
    tree = _as_arrays(brackets, states_BTD.shape[:2])
    factor = _one_if_splits_are_inside(tree)
    states_BTD *= factor  # so that the gradient is NaN too, even if no constituent counts
    at = jnp.arange(states_BTD.shape[1])
    squares = jnp.sum(states_BTD**2, axis=2)
    products = jnp.einsum("bad,bcd->bac", states_BTD, states_BTD, precision="highest")
    along = products**2 / jnp.maximum(squares[:, :, None], 1e-12)
    o_BTT = jnp.sqrt(jnp.maximum(squares[:, None, :] - along, 1e-12))

    # [b, constituent, k]
    from_before = _rows_at(o_BTT, tree.start - 1) * (tree.start > tree.sentence)[:, :, None]
    to_next = _diagonal(o_BTT, offset=1)[:, None, :]
    to_last = _rows_at(o_BTT.mT, tree.end - 1)
    scores = jnp.roll(from_before + to_next + to_last, 1, axis=2)  # indexed by the token k + 1

    in_sentence = tree.is_split[:, None, :] & (tree.sentence[:, None] == tree.sentence[:, :, None])
    is_candidate = in_sentence & (at > tree.start[:, :, None]) & (at < tree.end[:, :, None])
    log_shares = jax.nn.log_softmax(jnp.where(is_candidate, scores, -1e9))
    counts = tree.is_split & (is_candidate.sum(axis=2) > 1)
    losses = jnp.where(counts, -_diagonal(log_shares), 0)
    weights = counts / jnp.maximum(jnp.sum(in_sentence & counts[:, None, :], axis=2), 1)
    return LossTerm(factor * jnp.sum(losses * weights), jnp.round(weights.sum()))


def _as_arrays(brackets: Brackets, shape: tuple[int, ...]) -> Brackets:
    if not isinstance(brackets, Brackets):
        raise UserError('brackets must be a syntaxjax.Brackets, as batch["brackets"] is.')
    for name, array in brackets._asdict().items():
        require_shape(f"brackets.{name}", array, shape)
    positions = (as_indices("brackets", array) for array in brackets[1:])
    return Brackets(jnp.asarray(brackets.is_split, bool), *positions)


def _one_if_splits_are_inside(tree: Brackets) -> jax.Array:
    """See `one_if_valid`."""
    length = tree.start.shape[1]
    at = jnp.arange(length)
    starts_before = (tree.sentence <= tree.start) & (tree.start < at)
    ends_after = (at < tree.end) & (tree.end <= length)
    is_valid = (starts_before & ends_after) | ~tree.is_split
    rule = f"a constituent needs sentence <= start < its split < end <= {length}"
    return one_if_valid("brackets.is_split", tree.is_split, is_valid, rule).min()


# These two select with masks. Indexing would gather, and its gradient scatter: both slow on a TPU.


def _rows_at(x_BTT: jax.Array, rows_BT: jax.Array) -> jax.Array:
    """[b, s, :] is x[b, rows[b, s], :], in float32. A negative row gives zeros."""
    return jnp.matmul(jax.nn.one_hot(rows_BT, x_BTT.shape[1]), x_BTT, precision="highest")


def _diagonal(x_BTT: jax.Array, offset: int = 0) -> jax.Array:
    """[b, s] is x[b, s, s + offset], and 0 past the end."""
    return jnp.sum(jnp.where(jnp.eye(x_BTT.shape[1], k=offset, dtype=bool), x_BTT, 0), axis=2)
