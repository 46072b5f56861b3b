"""A model without some of its heads.

Shape letters: B rows, T tokens, L layers, H heads, d head width.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from syntaxjax.corpus.readers.passages import TextData
from syntaxjax.corpus.tokenizers.alignment import stripped
from syntaxjax.errors import UserError, require_choice
from syntaxjax.eval_data.minimal_pairs.reader import PairFiles
from syntaxjax.inference.batches import map_rows
from syntaxjax.inference.interventions import Heads, Numbers, select
from syntaxjax.inference.pair_scores import in_word_order
from syntaxjax.inference.text import MissingData, Text, frame, room_for_text
from syntaxjax.models.architecture import Architecture, Params
from syntaxjax.models.edits import Edit, recorder, with_edits
from syntaxjax.models.encoder_decoder import EncoderDecoder
from syntaxjax.models.networks import bind
from syntaxjax.models.transformer import Rows
from syntaxjax.runs.loading import Model, ModelLike, load_model, with_interventions

REPLACEMENTS = ("mean", "zero")
SENTENCES_IN_MEAN = 1000


def ablate(
    model: ModelLike,
    heads: Heads,
    *,
    replace_with: str = "mean",
    data: TextData | PairFiles | None = None,
    positions: Numbers | None = None,
    site: str = "heads",
    encoding: str = "utf-8",
) -> Model:
    """A model in which these heads put out a constant, whatever they read.

    Args:
        model: A run, `RUN/checkpoints/STEP`, or a Hugging Face name or folder.
        heads: Each a layer and a head, both from 0: such as `"2.3,4.1"` or `[(2, 3)]`.
        replace_with: `mean`, the head's mean output over all tokens of `data`; or `zero`.
        data: Files, of which the first 1,000 sentences are read, or a dataset, of which 1,000
            evenly spaced held-out ones are. By default the run's own dataset.
        positions: Tokens of each input, from 0, as `activations` lists them; by default all.
        site: For a T5, also `decoder.heads` or `decoder.cross_heads`.
        encoding: The encoding of the input files.
    """
    require_choice("What replaces a head", replace_with, REPLACEMENTS)
    model = load_model(model)
    selection = select(model, site, heads=heads, positions=positions)
    if replace_with == "zero":
        if data is not None:
            raise UserError("The text is for the heads' means. Drop it, or ablate with the mean.")
        zeros = selection.edit(put_in, jnp.zeros(selection.shape))
        intervention = selection.intervention("set to zero", "zero", lambda model: zeros)
    else:
        source, sentences = sentences_for_mean(model, data, encoding)

        def make_edit(model: Model) -> Edit:
            return selection.edit(put_in, head_means(model, sentences, site))

        action = f"set to the mean over {len(sentences):,} sentences of {source}"
        intervention = selection.intervention(action, sentences, make_edit)
    return with_interventions(model, [intervention])


def put_in(x_BTHd: jax.Array, layer: int, values_LHd: jax.Array) -> jax.Array:
    """The function of an `Edit` that gives each head a constant output."""
    return values_LHd[layer]


def sentences_for_mean(
    model: Model, data: TextData | PairFiles | None, encoding: str = "utf-8"
) -> tuple[str, list[str]]:
    """The name of the text, and some of its sentences: of pairs, both of evenly spaced ones."""
    if isinstance(data, PairFiles):
        pairs = itertools.islice(data, 0, None, math.ceil(2 * data.count / SENTENCES_IN_MEAN))
        return data.name, [text for pair in pairs for text in in_word_order(model, pair)]
    try:
        text = Text(model, data, SENTENCES_IN_MEAN, encoding)
    except MissingData as error:
        raise UserError(
            f"{error.cause} A head's mean is taken over some text: name it with --ablate_data "
            "(`data` in Python), or ablate with zero."
        ) from None
    return text.name, [stripped(sentence).text for _, sentence in text.sentences()]


def head_means(model: Model, sentences: Sequence[str], site: str = "heads") -> jax.Array:
    """[L, H, d] over all tokens, with any start and end token. A long sentence is cut."""
    inputs = (
        encoding.ids[: room_for_text(model)] for encoding in model.tokenizer.encode(sentences)
    )
    framed = [frame(model, ids, range(len(ids))).tokens for ids in inputs if ids]
    if not framed:
        raise UserError("The tokenizer finds no tokens in the text for the heads' means.")
    rows = enumerate({"tokens": tokens} for tokens in framed)
    total = sum(sums.astype(np.float64) for _, sums in map_rows(_head_sums, model, rows, site))
    return jnp.asarray(total / sum(map(len, framed)), jnp.float32)


@functools.partial(jax.jit, static_argnums=(0, 3))
def _head_sums(architecture: Architecture, params: Params, rows: Rows, site: str) -> jax.Array:
    """[B, L, H, d] over each row's tokens. A decoder is made to write its source again."""
    record, by_layer = recorder(site)
    network = bind(architecture, with_edits(params, record))
    encoded = network.body(rows).final
    if isinstance(network, EncoderDecoder):
        shifted = jnp.roll(rows["tokens"], 1, axis=1).at[:, 0].set(architecture.padding_id)
        targets = {"target_tokens": shifted, "target_segments": rows["segments"]}
        network.decode(encoded, {**rows, **targets})
    is_token = rows["segments"][:, :, None, None] > 0
    return jnp.stack([x.sum(axis=1, where=is_token) for x in by_layer.values()], axis=1)
