"""The description of a T5, with the prefix that STEP gives it."""

import dataclasses

from syntaxjax.layers.architecture import Architecture


@dataclasses.dataclass(frozen=True, kw_only=True)
class T5Architecture(Architecture):
    """`layers` is the encoder's depth. Positions are relative, so `max_positions` is a limit."""

    decoder_layers: int
    head_width: int
    gated: bool
    scale_output: bool  # by width ** -0.5, before the output table
    end_id: int
    position_buckets: int = 32
    position_distance: int = 128
    relations: tuple[str, ...] = ()  # those that a rule can name; none without STEP
    tuned_prefix: int = 0  # vectors that take the rules' place after fine-tuning

    def __post_init__(self) -> None:
        object.__setattr__(self, "relations", tuple(self.relations))  # JSON gives a list
