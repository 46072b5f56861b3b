"""A Flax model and a training loop of your own, with syntaxjax's batches and its six losses.

    python examples/own_loop.py DATASET

The dataset needs tags and trees. The config decides the batches alone: their size and order, what
is predicted, and how many there are. Set `data.false_syntax` to `wrong` in it for a control.
"""

import sys
from collections.abc import Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

import syntaxjax

WIDTH, HEADS = 64, 4
WEIGHTS = {
    "smoothing": 1.0,  # in place of the cross-entropy
    "attention_penalty": -0.01,  # a negative weight promotes attention along arcs
    "parent_head": 0.1,
    "tree_planting": 0.1,
    "tag_head": 0.1,
    "treereg": 0.1,
}


class OneBlock(nn.Module):
    """A transformer of one block, which returns its losses on a batch."""

    vocab_size: int
    tag_count: int

    @nn.compact
    def __call__(self, batch: dict[str, Any], pos_counts: jax.Array) -> dict[str, jax.Array]:
        segments, word_ids, causal = batch["segments"], batch["word_ids"], batch["causal"]
        parents, length = batch["parents"], segments.shape[1]
        x = nn.Embed(self.vocab_size, WIDTH)(batch["tokens"])
        x += nn.Embed(length, WIDTH)(batch["positions"])

        # A row packs several sentences, which must not see each other.
        visible = segments[:, :, None] == segments[:, None, :]
        visible &= jnp.tri(length, dtype=bool) | ~causal[:, None, None]
        queries, keys, values = (nn.DenseGeneral((HEADS, WIDTH // HEADS))(x) for _ in range(3))
        attention = nn.dot_product_attention_weights(queries, keys, mask=visible[:, None])
        x += jnp.einsum("bhqk,bkhd->bqhd", attention, values).reshape(x.shape)
        x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))

        scored = jnp.take_along_axis(nn.LayerNorm()(x), batch["scored"][:, :, None], axis=1)
        logits, labels = nn.Dense(self.vocab_size)(scored), batch["labels"]
        smoothed = syntaxjax.smoothed_cross_entropy(logits, labels, pos_counts)
        counts = (labels >= 0) * batch["row_weights"][:, None]
        penalties = syntaxjax.attention_penalty([queries], [keys], word_ids, parents, visible)
        kernel = self.param("tag_kernel", nn.initializers.normal(0.02), (WIDTH, self.tag_count))
        bias = self.param("tag_bias", nn.initializers.zeros, (self.tag_count,))
        first, second = attention[:, :1], attention[:, 1:2]  # a head for each loss
        terms = {
            "smoothing": syntaxjax.LossTerm((smoothed * counts).sum(), counts.sum()),
            "attention_penalty": syntaxjax.LossTerm(penalties.sum(), segments.max(axis=1).sum()),
            "parent_head": syntaxjax.parent_head_loss(first, word_ids, parents, causal),
            "tree_planting": syntaxjax.tree_planting_loss(
                second, word_ids, batch["distances"], causal
            ),
            "tag_head": syntaxjax.tag_head_loss(x, word_ids, batch["tags"], kernel, bias),
            "treereg": syntaxjax.treereg_loss(x[..., : WIDTH // 4], batch["brackets"]),
        }
        return {name: term.mean() for name, term in terms.items()}


def train(config: ConfigDict) -> Iterator[dict[str, float]]:
    """Yields the losses of each step."""
    batches = syntaxjax.TrainingBatches(config)
    model, optimizer = OneBlock(batches.vocab_size, len(batches.tags)), optax.adamw(3e-3)
    params = jax.jit(model.init)(jax.random.key(config.seed), batches[0], batches.pos_counts)
    opt_state = optimizer.init(params)

    def loss_fn(params: Any, batch: dict[str, Any]) -> tuple[Any, Any]:
        losses: Any = model.apply(params, batch, batches.pos_counts)
        return sum(WEIGHTS[name] * loss for name, loss in losses.items()), losses

    @jax.jit
    def train_step(params: Any, opt_state: Any, batch: dict[str, Any]) -> tuple[Any, Any, Any]:
        grads, losses = jax.grad(loss_fn, has_aux=True)(params, batch)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, losses

    for batch in batches:
        params, opt_state, losses = train_step(params, opt_state, batch)
        yield {name: float(loss) for name, loss in losses.items()}


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    sizes = {"train.steps": 200, "data.batch_size": 8, "data.sequence_length": 64}
    config = syntaxjax.load_config("causal:tiny", {"data.path": sys.argv[1], **sizes})
    for step, losses in enumerate(train(config), 1):
        if step == 1 or step % 20 == 0:
            print(f"step {step:3}", *(f"{name} {loss:.3f}" for name, loss in losses.items()))
