"""A model with an edit of its activations at a named site."""

import dataclasses
import hashlib
import numbers
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from syntaxjax.errors import UserError, abridged, require_choice
from syntaxjax.models.edits import Edit
from syntaxjax.runs.loading import Intervention, Model, ModelLike, load_model, with_interventions

#: `"2.3,4.1"`, `["2.3", "4.1"]` or `[(2, 3), (4, 1)]`: each a layer and a head, both from 0.
Heads = str | Iterable[str | Sequence[int]]
Numbers = int | Iterable[int]


class SiteShape(NamedTuple):
    layers: int  # 0 for a site that a network has once
    heads: int  # 0 for a site without heads
    width: int  # of one vector


def site_shapes(model: Model) -> dict[str, SiteShape]:
    """The sites that a user can name."""
    architecture, width = model.architecture, model.architecture.width

    def of_stack(layers: int) -> dict[str, SiteShape]:
        return {
            "embeddings": SiteShape(0, 0, width),
            "heads": SiteShape(layers, architecture.heads, architecture.head_size),
            "attention": SiteShape(layers, 0, width),
            "mlp": SiteShape(layers, 0, width),
            "residual": SiteShape(layers + 1, 0, width),
        }

    shapes = of_stack(architecture.layers) | {"features": SiteShape(0, 0, width)}
    if model.family.has_decoder:
        decoder = of_stack(model.t5.decoder_layers)
        decoder |= {f"cross_{name}": decoder[name] for name in ("heads", "attention")}
        shapes |= {f"decoder.{name}": shape for name, shape in decoder.items()}
    return shapes


class Selection(NamedTuple):
    """Where an edit applies. The masks are those of `Edit`."""

    site: str
    shape: SiteShape
    layers: np.ndarray | None
    positions: np.ndarray | None
    description: str

    def edit(self, function: Callable[[jax.Array, int, Any], jax.Array], arrays: Any) -> Edit:
        masks = jax.tree.map(jnp.asarray, (self.layers, self.positions))
        return Edit(self.site, function, arrays, *masks)

    def intervention(
        self, action: str, identity: object, make_edit: Callable[[Model], Edit]
    ) -> Intervention:
        """`action` says what is done there, and `identity` is all else that decides the edit."""
        return Intervention(
            description=f"{self.description} {action}",
            identity=(self.site, self.layers, self.positions, identity),
            has_positions=self.positions is not None and not self.positions.all(),
            make_edit=make_edit,
        )


def intervene(
    model: ModelLike,
    site: str,
    function: Callable[[jax.Array], ArrayLike],
    *,
    layers: Numbers | None = None,
    heads: Heads | None = None,
    positions: Numbers | None = None,
) -> Model:
    """A model in which each chosen vector x at the site becomes `function(x)`.

    Every probe, `generate` and `compare` take it, and so does `intervene`, for a further edit. The
    model that was passed in is unchanged. The layers, heads and positions, and the arrays that the
    function closes over, are inputs of the compiled programs, so a sweep over them compiles once.

    Args:
        model: A run, `RUN/checkpoints/STEP`, or a Hugging Face name or folder.
        site: `embeddings`; a block's `heads`, `attention` or `mlp`; `residual`; or `features`,
            which the output table multiplies. For a T5 these are the encoder's. Its decoder has
            `decoder.heads` and so on, with `decoder.cross_heads` and `decoder.cross_attention`.
        function: From one token's vector, or one head's, to its replacement. Write it with
            `jax.numpy`. It is traced at once, so a later change to what it reads has no effect.
        layers: Blocks, from 0; by default all. For `residual`, 0 is the embeddings and n is the
            output of n blocks, as in `activations`.
        heads: For a site of heads, in place of `layers`: such as `"2.3,4.1"` or `[(2, 3)]`.
        positions: Tokens of each input, from 0, as `activations` lists them; by default all.
    """
    model = load_model(model)
    selection = select(model, site, layers, heads, positions)
    traced, constants = _trace(function, selection.shape.width)
    action = f"edited by {getattr(function, '__name__', type(function).__name__)}"
    edit = selection.edit(traced, constants)
    intervention = selection.intervention(action, (traced.digest, constants), lambda model: edit)
    return with_interventions(model, [intervention])


def select(
    model: Model,
    site: str,
    layers: Numbers | None = None,
    heads: Heads | None = None,
    positions: Numbers | None = None,
) -> Selection:
    """Refuses what the model does not have. The masks' shapes depend on the site alone."""
    shapes, name = site_shapes(model), model.unedited_name
    require_choice(f"The site in {name}", site, shapes)
    shape, description = shapes[site], site
    if heads is not None and not shape.heads:
        raise UserError(f"The site {site} has no heads. Drop heads, or name a site of heads.")
    if heads is not None and layers is not None:
        raise UserError("A head is named with its layer, as in 2.3. Drop layers.")
    if layers is not None and not shape.layers:
        raise UserError(f"The site {site} is in no layer. Drop layers.")
    if positions is not None and site == "features":
        raise UserError("The site features is edited at all positions. Use the last residual.")

    # Masks of floats, so that a gradient can be taken of all of a model's `params`.
    layer_mask = np.ones((shape.layers, shape.heads or 1), np.float32) if shape.layers else None
    if layer_mask is not None and (heads is not None or layers is not None):
        layer_mask[:] = 0
        if heads is not None:
            named = read_heads(heads)
            for layer, head in named:
                _require_below(shape.layers, layer, "layer", f"the {site} of {name}")
                _require_below(shape.heads, head, "head", f"layer {layer} of {name}")
                layer_mask[layer, head] = 1
            description += " " + abridged([f"{layer}.{head}" for layer, head in named])
        else:
            chosen = _read_numbers(layers, shape.layers, "layer", f"the {site} of {name}")
            layer_mask[chosen] = 1
            description += f" in layer {abridged(list(map(str, chosen)))}"

    longest = model.architecture.max_positions
    position_mask = None if site == "features" else np.ones(longest + 1, np.float32)
    if position_mask is not None and positions is not None:
        chosen = _read_numbers(positions, longest, "position", f"an input of {name}")
        position_mask[:] = np.isin(np.arange(longest + 1), chosen)
        description += f" at position {abridged(list(map(str, chosen)))}"
    return Selection(site, shape, layer_mask, position_mask, description)


def read_heads(heads: Heads) -> list[tuple[int, int]]:
    """Each once, in rising order."""
    named: Any = heads.strip(", ").split(",") if isinstance(heads, str) else heads
    pairs = set()
    for head in named if isinstance(named, Iterable) else [named]:
        if isinstance(head, str) and (match := re.fullmatch(r"\s*(\d+)\.(\d+)\s*", head)):
            pairs.add((int(match[1]), int(match[2])))
        elif np.shape(head) == (2,) and all(map(_is_integer, head)):
            pairs.add((int(head[0]), int(head[1])))
        else:  # a number will not do, since 2.1 and 2.10 are different heads
            raise UserError(
                f"{head!r} is not a head. Write LAYER.HEAD, both from 0, as in '2.3,4.1'."
            )
    if not pairs:
        raise UserError("No head is named. Write LAYER.HEAD, both from 0, as in '2.3,4.1'.")
    return sorted(pairs)


def _read_numbers(given: Any, count: int, noun: str, owner: str) -> list[int]:
    listed = np.ravel(list(given) if isinstance(given, Iterable) else given).tolist()
    if not listed or not all(map(_is_integer, listed)):
        raise UserError(f"{noun}s is {given!r}, but must be one or more whole numbers.")
    for number in listed:
        _require_below(count, number, noun, owner)
    return sorted(set(listed))


def _is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _require_below(count: int, number: int, noun: str, owner: str) -> None:
    if not 0 <= number < count:
        raise UserError(
            f"There is no {noun} {number} in {owner}: its {noun}s are numbered 0 to {count - 1}."
        )


@dataclasses.dataclass(frozen=True)
class _TracedFunction:
    """Equal for functions that compute alike, so that they share compiled programs and results.

    It gets one vector at a time, so it cannot mix the sentences that share a packed row.
    """

    digest: str
    jaxpr: Any = dataclasses.field(compare=False, repr=False)

    def __call__(self, x: jax.Array, layer: int, constants: Sequence[jax.Array]) -> jax.Array:
        def of_vector(vector: jax.Array) -> jax.Array:
            return jax.core.eval_jaxpr(self.jaxpr, constants, vector)[0]

        return jnp.vectorize(of_vector, signature="(d)->(d)")(x)


def _trace(
    function: Callable[[jax.Array], ArrayLike], width: int
) -> tuple[_TracedFunction, list[jax.Array]]:
    """The function's operations, and copies of the arrays that it closes over."""

    def whole_vector(x: jax.Array) -> jax.Array:
        return jnp.broadcast_to(function(x), x.shape).astype(x.dtype)

    vector = jax.ShapeDtypeStruct((width,), jnp.float32)
    try:
        with jax.default_matmul_precision("highest"):
            closed = jax.make_jaxpr(whole_vector)(vector)
    except (TypeError, ValueError, IndexError) as error:
        raise UserError(
            f"An edit of this site must be a function from one vector of {width} numbers to "
            f"another, written with jax.numpy. This one fails: {str(error).splitlines()[0]}"
        ) from error
    jaxpr, constants = closed.jaxpr, [jnp.array(array) for array in closed.consts]
    # The jaxpr's text lacks the arrays inside a jitted part, and the lowered text `stop_gradient`.
    lowered = jax.jit(lambda c, x: jax.core.eval_jaxpr(jaxpr, c, x)).lower(constants, vector)
    digest = hashlib.sha256(f"{jaxpr}{lowered.as_text()}".encode()).hexdigest()
    return _TracedFunction(digest, jaxpr), constants


def note_on_weights(model: Model) -> dict[str, str]:
    """For the result of a probe that reads the weights, and does not run the network."""
    note = "This is measured on the weights, which an intervention leaves as they are."
    return {"note": note} if model.interventions else {}
