"""Training a byte-level BPE vocabulary, as GPT-2 and GPT-BERT have."""

from collections.abc import Iterable

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from syntaxjax.corpus.tokenizers.sentencepiece_model import ROLES, Parts, trained_normalizer

_BOUNDARY_AS_BYTE = "\u0100"  # how byte-level BPE spells WORD_BOUNDARY


def train_byte_level(texts: Iterable[str], vocab_size: int, lowercase: bool) -> Parts:
    """A space is put before each text, so that a word has the same pieces wherever it stands."""
    roles = {role: token for role, token in ROLES.items() if role != "unknown"}
    backend = tokenizers.Tokenizer(models.BPE())
    backend.normalizer = trained_normalizer(lowercase)
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=True)
    at_boundaries = pre_tokenizers.Split(_BOUNDARY_AS_BYTE, "removed")
    backend.pre_tokenizer = pre_tokenizers.Sequence([as_bytes, at_boundaries])
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=list(roles.values()),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    backend.pre_tokenizer, backend.decoder = as_bytes, decoders.ByteLevel()
    start, end = ((roles[role], backend.get_vocab()[roles[role]]) for role in ("start", "end"))
    backend.post_processor = processors.RobertaProcessing(end, start, trim_offsets=False)
    return backend, roles
