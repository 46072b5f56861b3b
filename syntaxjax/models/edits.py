"""Edits of a network's activations, which travel in its parameters.

The network hands each activation to its `Editor`, under the name of a site. With no edits, that
returns it as it is, so the compiled program is that of a network without sites.

Shape letters: B rows, T tokens, D width, H heads, d head width.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp

from syntaxjax.models.architecture import Params

#: The key of the parameters under which a tuple of edits may lie.
EDITS = "edits"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Edit:
    """x -> function(x, layer, arrays), where the masks allow it.

    The site and the function are compiled in. The arrays and the masks are inputs of the program.

    Args:
        site: `heads` is [B, T, H, d], `attention_weights` [B, H, T, T] and `features` [..., D].
            `embeddings`, `attention`, `mlp` and `residual` are [B, T, D]. A decoder's sites start
            with `decoder.`, and those of its attention to the source with `decoder.cross_`.
        function: Gets the site's whole array. It must be hashable.
        arrays: Any tree of them.
        layers: [layers], or [layers, H] for heads: above 0 where the edit applies. None is all.
        positions: The same by a token's position. The last entry stands for all later ones too.
    """

    site: str = dataclasses.field(metadata={"static": True})
    function: Callable[[jax.Array, int, Any], jax.Array] = dataclasses.field(
        metadata={"static": True}
    )
    arrays: Any = None
    layers: jax.Array | None = None
    positions: jax.Array | None = None

    def apply(self, x: jax.Array, layer: int, positions_BT: jax.Array | None) -> jax.Array:
        edited = jnp.broadcast_to(self.function(x, layer, self.arrays), x.shape).astype(x.dtype)
        if self.layers is not None:
            edited = jnp.where(self.layers[layer][..., None] > 0, edited, x)
        if self.positions is not None:
            assert positions_BT is not None
            is_chosen = jnp.take(self.positions, positions_BT, mode="clip") > 0
            trailing = (1,) * (x.ndim - is_chosen.ndim)
            edited = jnp.where(is_chosen.reshape(is_chosen.shape + trailing), edited, x)
        return edited


def with_edits(params: Params, *edits: Edit) -> Params:
    """These edits come after any that the parameters hold."""
    return {**params, EDITS: (*params.get(EDITS, ()), *edits)}


def without_edits(params: Params) -> Params:
    return {name: tree for name, tree in params.items() if name != EDITS}


def recorder(site: str) -> tuple[Edit, dict[int, jax.Array]]:
    """An edit that changes nothing, and the dictionary that it fills with each layer's array.

    Make it, run the network and read the dictionary inside one jitted function.
    """
    by_layer: dict[int, jax.Array] = {}

    def record(x: jax.Array, layer: int, arrays: None) -> jax.Array:
        by_layer[layer] = x
        return x

    return Edit(site, record), by_layer


@dataclasses.dataclass(frozen=True, eq=False)
class Editor:
    """A network's edits, and where in the network they are being applied."""

    edits: tuple[Edit, ...] = ()
    prefix: str = ""  # of the sites' names
    layer: int = 0
    positions: jax.Array | None = None  # [B, T], or one for all tokens

    def __call__(self, site: str, x: jax.Array) -> jax.Array:
        for edit in self.edits:
            if edit.site == self.prefix + site:
                x = edit.apply(x, self.layer, self.positions)
        return x

    def within(self, prefix: str) -> Self:
        return dataclasses.replace(self, prefix=self.prefix + prefix)

    def in_layer(self, layer: int) -> Self:
        return dataclasses.replace(self, layer=layer)

    def on_rows(self, rows: Mapping[str, Any]) -> Self:
        """For rows with `positions`, or with `segments` from which those follow."""
        if not self.edits:
            return self
        positions = rows["positions"] if "positions" in rows else _positions_in(rows["segments"])
        return dataclasses.replace(self, positions=positions)


#: That of a network without edits.
NO_EDITS = Editor()


def _positions_in(segments_BT: jax.Array) -> jax.Array:
    index = jnp.arange(segments_BT.shape[1])
    starts_segment = segments_BT != jnp.roll(segments_BT, 1, axis=1)
    return index - jax.lax.cummax(jnp.where(starts_segment, index, 0), axis=1)
