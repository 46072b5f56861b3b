"""The loss and the probe of the stored study. Its runs hold their hashes, so do not change them."""

import jax
import numpy as np
import optax

import syntaxjax


class GuessTags(syntaxjax.WeightedLoss):
    name = "guess_tags"
    layer: int = syntaxjax.field(1, "The layer that predicts the tags.")

    def reads(self):
        return syntaxjax.Reads(hidden=[self.layer], words=["tags"])

    def initial_params(self, key):
        shape = self.context.architecture.width, len(self.context.tags)
        return {"classifier": 0.02 * jax.random.normal(key, shape)}

    def terms(self, params, seen):
        logits = seen.hidden[self.layer] @ params["classifier"]
        tags = seen.words.tags
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, tags.clip(0))
        return syntaxjax.LossTerm(total=(losses * (tags >= 0)).sum(), divisor=(tags >= 0).sum())


class WordNorm(syntaxjax.Probe):
    name = "word_norm"
    needs = ("treebank",)
    headline = syntaxjax.Headline("norm", "Norm of a word")

    def measure(self, model, data=None, limit=None):
        states = [each.hidden[0] for each in syntaxjax.word_states(model, data, limit=limit)]
        return {"norm": np.linalg.norm(np.concatenate(states), axis=1).mean()}
