"""The size of a model's weights."""

import jax
import numpy as np

from syntaxjax.inference.interventions import note_on_weights
from syntaxjax.models.edits import without_edits
from syntaxjax.probes.base import COMMON_HELP, Headline, Probe, with_help
from syntaxjax.probes.results import Result, controlled
from syntaxjax.runs.loading import Model, ModelLike, load_model


@with_help(COMMON_HELP)
def weight_norm(model: ModelLike, *, control: bool = True) -> Result:
    """The L2 norm of all parameters, with tied ones counted once."""

    def measure(model: Model) -> Result:
        leaves = jax.tree.leaves(without_edits(model.params))
        squares = sum(np.square(np.asarray(leaf), dtype=np.float64).sum() for leaf in leaves)
        return {"weight_norm": np.sqrt(squares), "parameters": sum(leaf.size for leaf in leaves)}

    model = load_model(model)
    return controlled(model, measure, control, "weight_norm") | note_on_weights(model)


class WeightNorm(Probe):
    """The L2 norm of all parameters."""

    name = "weight_norm"
    measure = staticmethod(weight_norm)
    headline = Headline(key="weight_norm", label="Weight norm", control="")
    in_every_study = False
