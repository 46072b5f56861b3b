"""The description of a transformer, from which its network is built."""

import dataclasses
from typing import Self

MASKED_FAMILIES = ("bert", "roberta")
CAUSAL_FAMILIES = ("gpt2",)
SEQ2SEQ_FAMILIES = ("t5",)


@dataclasses.dataclass(frozen=True)
class Architecture:
    """Every combination of `family` and `pre_norm` that trains is a stock transformers class."""

    family: str
    vocab_size: int
    layers: int
    width: int
    heads: int
    feedforward: int
    max_positions: int
    pre_norm: bool
    tie_embeddings: bool = True
    activation: str = "gelu"
    norm_epsilon: float = 1e-5
    token_types: int = 2
    padding_id: int = 0
    # These change how the network runs, and none of its weights.
    dropout: float = 0.0
    attention_dropout: float = 0.0
    dtype: str = "float32"
    remat: bool = False
    attention: str = "plain"  # or a fused kernel: cudnn or splash
    vocab_multiple: int = 1  # logits are padded to one; the padding gets no probability

    @property
    def causal(self) -> bool:
        return self.family in CAUSAL_FAMILIES

    @property
    def seq2seq(self) -> bool:
        return self.family in SEQ2SEQ_FAMILIES

    @property
    def position_offset(self) -> int:
        """RoBERTa counts positions from just after its padding id."""
        return self.padding_id + 1 if self.family == "roberta" else 0

    @property
    def embedding_norm(self) -> bool:
        """GPT-2 has no LayerNorm on its embeddings, nor has Megatron's pre-LayerNorm BERT."""
        return self.family == "roberta" or not self.pre_norm

    @property
    def vocab_padding(self) -> int:
        return -self.vocab_size % self.vocab_multiple

    def for_inference(self) -> Self:
        exact = dataclasses.replace(self, dropout=0.0, attention_dropout=0.0, dtype="float32")
        return dataclasses.replace(exact, remat=False, attention="plain", vocab_multiple=1)
