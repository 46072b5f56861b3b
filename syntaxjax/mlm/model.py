"""The masked language model."""

import jax
import jax.numpy as jnp
from flax import nnx

from syntaxjax.layers.architecture import Architecture
from syntaxjax.layers.block import ACTIVATIONS, layer_norm, linear
from syntaxjax.layers.transformer import LanguageModel


class MaskedLM(LanguageModel):
    """An encoder whose head is dense, activation, LayerNorm, then the output table and a bias."""

    def __init__(self, architecture: Architecture, rngs: nnx.Rngs) -> None:
        super().__init__(architecture, rngs)
        self.head_dense = linear(architecture.width, architecture.width, architecture, rngs)
        self.head_norm = layer_norm(architecture, rngs)
        self.output_bias = nnx.Param(jnp.zeros(architecture.vocab_size))

    def features(self, hidden: jax.Array) -> jax.Array:
        # RoBERTa's head uses GELU whatever its blocks use.
        name = "gelu" if self.architecture.family == "roberta" else self.architecture.activation
        return self.head_norm(ACTIVATIONS[name](self.head_dense(hidden)))

    def project(self, features: jax.Array) -> jax.Array:
        bias = jnp.pad(self.output_bias[...], (0, self.architecture.vocab_padding))
        return super().project(features) + bias
