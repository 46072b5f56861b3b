"""A transformer with a head. Its parameters live outside it, as a plain nested dictionary."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict

from syntaxjax.models.architecture import Architecture, Params
from syntaxjax.models.attention_mask import AttentionMask
from syntaxjax.models.cpu_kernels import matmul_transposed
from syntaxjax.models.edits import EDITS, NO_EDITS, Editor
from syntaxjax.models.layers import INITIAL_STD, Linear, TokenTable, activate, norm_layer
from syntaxjax.models.sharding import FSDP, ROWS, TENSOR, WeightAxes, sharding_constraint
from syntaxjax.models.transformer import Rows, Transformer


class Network(nnx.Module):
    body: Transformer
    editor = NO_EDITS  # `bind` sets it

    def __init__(self, architecture: Architecture, rngs: nnx.Rngs) -> None:
        self.architecture = architecture
        self.body = network_class(architecture).make_body(architecture, rngs)

    @classmethod
    def make_body(cls, architecture: Architecture, rngs: nnx.Rngs) -> Transformer:
        return Transformer(architecture, rngs)

    @classmethod
    def initial_params(cls, architecture: Architecture, key: jax.Array, *more: Any) -> Params:
        """`more` are any further arguments of the class, here and below."""
        return nnx.to_pure_dict(nnx.state(cls(architecture, nnx.Rngs(key), *more)))

    @classmethod
    def bind(cls, architecture: Architecture, params: Params, *more: Any) -> Self:
        """The network with these parameters and any edits among them. It ignores all others."""
        graph, paths = _outline(cls, architecture, *more)
        weights = flatten_dict(params)
        network = nnx.merge(graph, unflatten_dict({path: weights[path] for path in paths}))
        if EDITS in params:
            for _, module in nnx.iter_modules(network):
                if hasattr(module, "editor"):
                    module.editor = Editor(params[EDITS])
        return network


@functools.cache
def _outline(network: type[Network], architecture: Architecture, *more: Any) -> tuple[Any, Any]:
    """The modules without their weights, and the paths of those."""
    graph, state = nnx.split(nnx.eval_shape(lambda: network(architecture, nnx.Rngs(0), *more)))
    return graph, list(flatten_dict(nnx.to_pure_dict(state)))


class LanguageModel(Network):
    """A network that scores the vocabulary: logits = features(hidden) . output table.

    To add a head of your own, subclass it: make the layers in `__init__`, and use them in
    `features`.

    Args:
        architecture: What to build.
        rngs: The source of the first weights.
    """

    def __init__(self, architecture: Architecture, rngs: nnx.Rngs) -> None:
        super().__init__(architecture, rngs)
        if not architecture.tie_embeddings:
            self.output = TokenTable(architecture, rngs, INITIAL_STD)

    def hidden_at(self, rows: Rows, at_B: jax.Array) -> jax.Array:
        """[B, D]: the state that predicts for each row's position `at`."""
        return self.body(rows, at=at_B[:, None]).final[:, 0]

    def hidden_from(
        self, rows: Rows, layer: jax.Array, x_BTD: jax.Array, mask: AttentionMask | None = None
    ) -> jax.Array:
        """[B, M, D]: `hidden_at` the rows' `at` [B, M], from `x` as that layer's states."""
        return self.body.from_layer(rows, layer, x_BTD, rows["at"], mask)

    def features(self, hidden: jax.Array) -> jax.Array:
        """[..., D] -> [..., D], in the space of the output table."""
        return hidden

    def edited_features(self, hidden: jax.Array) -> jax.Array:
        return self.editor("features", self.features(hidden))

    def project(self, features: jax.Array) -> jax.Array:
        """[..., D] -> [..., V] float32 logits, and any padding."""
        architecture = self.architecture
        table = self.body.tokens if architecture.tie_embeddings else self.output
        dtype, padding = architecture.array_dtype, architecture.vocab_padding
        flat = sharding_constraint(features.reshape(-1, features.shape[-1]).astype(dtype), ROWS)
        padded = jnp.pad(table.embedding[...].astype(dtype), ((0, padding), (0, 0)))
        logits = matmul_transposed(flat, sharding_constraint(padded, TENSOR), architecture)
        if padding:
            logits = jnp.where(jnp.arange(logits.shape[1]) < architecture.vocab_size, logits, -1e30)
        return sharding_constraint(logits, ROWS, TENSOR).reshape(*features.shape[:-1], -1)

    def logits(self, hidden: jax.Array) -> jax.Array:
        return self.project(self.edited_features(hidden))


class MaskedLM(LanguageModel):
    """BERT's head: dense, activation and norm, then the output table and a bias."""

    def __init__(self, architecture: Architecture, rngs: nnx.Rngs) -> None:
        super().__init__(architecture, rngs)
        width = architecture.width
        self.head_dense = Linear(width, width, architecture, rngs, (FSDP, None))
        self.head_norm = norm_layer(architecture, rngs)
        self.output_bias = nnx.Param(jnp.zeros(architecture.vocab_size))

    def head_activation(self) -> str:
        return self.architecture.activation

    def features(self, hidden: jax.Array) -> jax.Array:
        dense = self.head_dense(hidden)
        return self.head_norm(activate(dense, self.head_activation(), self.architecture))

    def project(self, features: jax.Array) -> jax.Array:
        bias = jnp.pad(self.output_bias[...], (0, self.architecture.vocab_padding))
        return super().project(features) + bias


def network_class(architecture: Architecture) -> type[LanguageModel]:
    return architecture.network or LanguageModel


def bind(architecture: Architecture, params: Params) -> LanguageModel:
    """The network, with these parameters."""
    return network_class(architecture).bind(architecture, params)


def initial_params(architecture: Architecture, key: jax.Array) -> Params:
    return network_class(architecture).initial_params(architecture, key)


@functools.lru_cache(maxsize=8)  # a study asks again for each run and checkpoint
def param_shapes(architecture: Architecture) -> Params:
    return jax.eval_shape(lambda: initial_params(architecture, jax.random.key(0)))


@functools.lru_cache(maxsize=8)
def weight_axes(architecture: Architecture) -> WeightAxes:
    network = nnx.eval_shape(lambda: network_class(architecture)(architecture, nnx.Rngs(0)))
    return {
        tuple(map(str, (*path, name))): axes
        for path, layer in nnx.iter_modules(network)
        if isinstance(layer, Linear | TokenTable)
        for name, axes in layer.weight_axes().items()
    }


def dotted(path: jax.tree_util.KeyPath) -> str:
    """A weight's path as text, such as `body.blocks.0.query.kernel`."""
    return jax.tree_util.keystr(path, simple=True, separator=".")
