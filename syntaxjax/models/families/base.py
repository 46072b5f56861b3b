"""A family: a design of network, and the Hugging Face classes that hold it."""

from typing import ClassVar

from syntaxjax.config.component import Component
from syntaxjax.errors import UserError
from syntaxjax.models.architecture import Architecture
from syntaxjax.models.stock import Stock, StockConfig


class Family(Component):
    """Subclass it to train a network of your own design, with `model.family` set to its `name`.

    Attributes:
        name: What `model.family` calls it, and the section of its own config keys.
        objective: The objective that it is trained with, unless the config names another.
        pre_norm: The value that `model.pre_norm` must have, if it has only one form.
        usual_vocab_size: What `syntaxjax compile` assumes without a dataset.
        model_types: The values of `model_type` in a config.json that `from_stock` reads.
        example_keys: The config keys that `syntaxjax check` must set to build a small one.
    """

    component_type = "family"
    objective: ClassVar[str] = "causal"
    pre_norm: ClassVar[bool | None] = None
    has_decoder: ClassVar[bool] = False
    usual_vocab_size: ClassVar[int] = 8192
    model_types: ClassVar[tuple[str, ...]] = ()
    example_keys: ClassVar[dict[str, object]] = {}

    def architecture(self, shape: Architecture) -> Architecture:
        """This family's design at the size of `shape`, which has the `model` keys' values."""
        raise UserError(f"The family {self.name} must define architecture(self, shape).")

    def from_stock(self, config: StockConfig) -> Architecture:
        """The architecture that a config.json of one of `model_types` describes."""
        raise UserError(f"The family {self.name} must define from_stock(self, config).")

    def objective_of(self, config: StockConfig) -> str:
        """The objective of the model that a config.json describes."""
        return self.objective

    def to_stock(self, architecture: Architecture, head: str) -> Stock | None:
        """The transformers class for `masked`, `causal`, `seq2seq` or `classifier`, if one fits."""
        return None
