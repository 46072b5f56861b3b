"""The shipped components. Each is imported when it is first asked for."""

import pkgutil
from typing import Any

#: By type and name, the class's import path below `syntaxjax`. Probes are in a report's order.
SHIPPED = {
    "family": {
        "bert": "models.families.bert:Bert",
        "distilbert": "models.families.distilbert:DistilBert",
        "gpt2": "models.families.gpt2:Gpt2",
        "gpt_neox": "models.families.gpt_neox:GptNeox",
        "llama": "models.families.llama:Llama",
        "qwen2": "models.families.llama:Qwen2",
        "qwen3": "models.families.llama:Qwen3",
        "modernbert": "models.families.modernbert:ModernBert",
        "roberta": "models.families.roberta:Roberta",
        "t5": "models.families.t5:T5",
    },
    "objective": {
        "causal": "objectives.causal:Causal",
        "hybrid": "objectives.hybrid:Hybrid",
        "mlm": "objectives.mlm:Mlm",
        "step": "objectives.step:Step",
    },
    "loss": {
        "attention_penalty": "losses.attention_penalty:AttentionPenalty",
        "parent_head": "losses.parent_head:ParentHead",
        "smoothing": "losses.smoothing:Smoothing",
        "tag_head": "losses.tag_head:TagHead",
        "tree_planting": "losses.tree_planting:TreePlanting",
        "treereg": "losses.treereg:TreeReg",
        "z_loss": "losses.z_loss:ZLoss",
    },
    "probe": {
        "pairs": "probes.behaviour.pairs:MinimalPairs",
        "babylm": "probes.behaviour.babylm:BabyLm",
        "syntaxgym": "probes.behaviour.syntaxgym:SyntaxGym",
        "hierarchy": "probes.behaviour.hierarchy:Hierarchy",
        "uas": "probes.attention.uas:AttentionUas",
        "beyond_offsets": "probes.attention.beyond_offsets:BeyondOffsets",
        "structural": "probes.representations.structural:Structural",
        "linear": "probes.representations.linear:LinearProbes",
        "patching": "probes.causal.patching:Patching",
        "das": "probes.causal.das:CausalDirection",
        "frequency_bias": "probes.behaviour.frequency_bias:FrequencyBias",
        "anisotropy": "probes.representations.anisotropy:Anisotropy",
        "frequency_direction": "probes.frequency.frequency_direction:FrequencyDirection",
        "frequency_points": "probes.frequency.points:FrequencyPoints",
        "undertrained": "probes.frequency.undertrained:Undertrained",
        "ablation": "probes.causal.ablation:Ablation",
        "erasure": "probes.causal.erasure:Erasure",
        "heads": "probes.attention.head_views:HeadViews",
        "step": "probes.step.step_accuracy:StepAccuracy",
        "lookup_heads": "probes.step.lookup_heads:LookupHeads",
        "attention_entropy": "probes.attention.entropy:AttentionEntropy",
        "context": "probes.behaviour.context:ContextWindow",
        "perplexity": "probes.behaviour.perplexity:Perplexity",
        "reading_times": "probes.behaviour.reading_times:ReadingTimeGain",
        "surprisal": "probes.behaviour.surprisal:Surprisal",
        "acquisition": "probes.dynamics.acquisition:Acquisition",
        "fisher": "probes.dynamics.gradients:Fisher",
        "onsets": "probes.dynamics.onsets:Onsets",
        "weight_norm": "probes.dynamics.weight_norm:WeightNorm",
        "steering": "probes.frequency.steering:Steering",
        "cka": "probes.representations.cka:Cka",
        "twonn": "probes.representations.dimension:IntrinsicDimension",
        "prefix_masking": "probes.step.tuned_prefix:PrefixMasking",
        "read_prefix": "probes.step.tuned_prefix:ReadPrefix",
    },
}


def shipped_class(component_type: str, name: str) -> Any:
    return pkgutil.resolve_name(f"syntaxjax.{SHIPPED[component_type][name]}")
