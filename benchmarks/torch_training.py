"""The peer in training: stock transformers classes, on the batches that we train on."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn import functional

Batch = Mapping[str, torch.Tensor]
Loss = Callable[[Any, Batch], torch.Tensor]

_CLASSES = {
    "masked": transformers.AutoModelForMaskedLM,
    "causal": transformers.AutoModelForCausalLM,
    "hybrid": transformers.AutoModelForMaskedLM,
    "t5": transformers.AutoModelForSeq2SeqLM,
}


def load(kind: str, folder: Path, device: str, attention_maps: bool = False) -> Any:
    implementation = "eager" if attention_maps else "sdpa"
    return _CLASSES[kind].from_pretrained(folder, attn_implementation=implementation).to(device)


def tensors(batch: Mapping[str, np.ndarray], device: str) -> dict[str, torch.Tensor]:
    placed = {name: torch.from_numpy(array).to(device) for name, array in batch.items()}
    return {name: x if x.is_floating_point() else x.long() for name, x in placed.items()}


def _within_segments(batch: Batch, causal: bool | torch.Tensor = False) -> torch.Tensor:
    """[B, 1, T, T], added to the scores. `causal` is for all rows, or is [B]."""
    visible = batch["segments"][:, :, None] == batch["segments"][:, None, :]
    causal = torch.as_tensor(causal, device=visible.device).reshape(-1, 1, 1)
    return torch.where(torch.where(causal, visible.tril(), visible), 0.0, -1e30)[:, None]


def _masked_outputs(model: Any, batch: Batch, maps: bool) -> tuple[Any, torch.Tensor, torch.Tensor]:
    """With the logits and labels of the scored positions."""
    offset = model.config.pad_token_id + 1 if "roberta" in model.config.model_type else 0
    outputs = model(
        batch["tokens"],
        attention_mask=_within_segments(batch),
        position_ids=batch["positions"] + offset,
        output_attentions=maps,
    )
    rows = torch.arange(len(batch["tokens"]), device=batch["tokens"].device)[:, None]
    return outputs, outputs.logits[rows, batch["scored"]].flatten(0, 1), batch["labels"].flatten()


def masked_loss(model: Any, batch: Batch) -> torch.Tensor:
    _, logits, labels = _masked_outputs(model, batch, maps=False)
    return functional.cross_entropy(logits.float(), labels, ignore_index=-1)


def causal_loss(model: Any, batch: Batch) -> torch.Tensor:
    inputs = {"attention_mask": _within_segments(batch, True), "position_ids": batch["positions"]}
    logits = model(batch["tokens"], **inputs, use_cache=False).logits.flatten(0, 1)
    return functional.cross_entropy(logits.float(), batch["labels"].flatten(), ignore_index=-1)


def hybrid_loss(model: Any, batch: Batch) -> torch.Tensor:
    mask = _within_segments(batch, batch["causal"] > 0)
    logits = model(batch["tokens"], attention_mask=mask, position_ids=batch["positions"]).logits
    labels = batch["labels"].flatten()
    losses = functional.cross_entropy(
        logits.flatten(0, 1).float(), labels, ignore_index=-1, reduction="none"
    )
    weights = (batch["row_weights"][:, None] * (batch["labels"] >= 0)).flatten()
    return (losses * weights).sum() / weights.sum()


def t5_loss(model: Any, batch: Batch) -> torch.Tensor:
    """For denoising, whose rows hold one example each, without padding."""
    outputs = model(batch["tokens"], decoder_input_ids=batch["target_tokens"], use_cache=False)
    logits = outputs.logits.flatten(0, 1)
    return functional.cross_entropy(logits.float(), batch["labels"].flatten(), ignore_index=-1)


def dense_targets(pos_counts: np.ndarray, alpha: float, temperature: float) -> torch.Tensor:
    """[V, V]: each label's smoothed target."""
    counts = torch.from_numpy(pos_counts).float()
    profiles, counted = functional.normalize(counts), counts.sum(dim=1) > 0
    own = torch.eye(len(counts))
    scores = (profiles @ profiles.T / temperature).masked_fill(own.bool() | ~counted, -torch.inf)
    return torch.where(counted[:, None], (1 - alpha) * own + alpha * scores.softmax(dim=1), own)


def papers_loss(targets: torch.Tensor, weight: float) -> Loss:
    """Smoothing from a dense target matrix, and the penalty from every layer's attention maps."""

    def loss(model: Any, batch: Batch) -> torch.Tensor:
        outputs, logits, labels = _masked_outputs(model, batch, maps=True)
        losses = functional.cross_entropy(logits.float(), targets[labels], reduction="none")
        smoothed = (losses * (labels >= 0)).sum() / (labels >= 0).sum()

        words = batch["parents"].shape[1]
        member = functional.one_hot(batch["word_ids"] + 1, words + 1)[:, None, :, 1:].float()
        mean = member / member.sum(dim=2, keepdim=True).clamp(min=1)
        strongest = torch.stack(
            [(mean.mT @ layer.float() @ member).amax(dim=1) for layer in outputs.attentions]
        ).amax(dim=0)
        parent = functional.one_hot(batch["parents"], words + 1)[..., 1:]
        penalty = ((strongest + strongest.mT) * parent).sum() / batch["segments"].amax(dim=1).sum()
        return smoothed + weight * penalty

    return loss


def updater(model: Any, loss: Loss, device: str, compiled: bool) -> Callable[[Batch], None]:
    """Clipping and fused AdamW, in bfloat16 on a GPU as ours is."""
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4, weight_decay=0, fused=True)
    loss = torch.compile(loss) if compiled else loss

    def update(batch: Batch) -> None:
        with torch.autocast(device, torch.bfloat16, enabled=device != "cpu"):
            value = loss(model, batch)
        value.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return update


def peak_bytes(model: Any, update: Callable[[], None], device: str) -> int:
    """The weights, AdamW's two moments, and the most that one update allocates beyond them."""
    resident = 3 * sum(weight.nbytes for weight in model.parameters())
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        update()
        return resident + torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        update()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return resident + int(np.cumsum(changes).max())
