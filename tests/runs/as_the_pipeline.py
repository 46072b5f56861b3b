"""Scores sentences with transformers alone, calling it as BabyLM's pipeline does.

    python as_the_pipeline.py SENTENCES_AS_JSON FOLDER:BACKEND ...

It prints JSON, and runs under any version of transformers.
"""

import json
import sys

import torch
import transformers


def score(network, processor, backend, sentences):
    """Inputs are padded on the right, and a token is scored if it has characters of the text."""
    inputs, questions = [], []
    for number, sentence in enumerate(sentences):
        encoded = processor(text=sentence, return_offsets_mapping=True)
        ids = encoded["input_ids"]
        for at, (_, end) in enumerate(encoded["offset_mapping"]):
            if end > 0:
                shown = list(ids)
                if backend != "causal":
                    shown[at] = processor.mask_token_id
                inputs.append(torch.tensor(shown))
                questions.append((number, at if backend == "mlm" else at - 1, ids[at]))
    pad = torch.nn.utils.rnn.pad_sequence
    logits = network(
        input_ids=pad(inputs, True, processor.pad_token_id),
        attention_mask=pad([torch.ones_like(each) for each in inputs], True),
    ).logits
    scores = [0.0] * len(sentences)
    for row, (number, at, label) in zip(logits.log_softmax(-1), questions, strict=True):
        scores[number] += row[at, label].item()
    return scores


@torch.no_grad()
def check(folder, backend, sentences):
    is_causal = backend == "causal"
    kind = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForMaskedLM
    try:
        network, report = kind.from_pretrained(folder, output_loading_info=True)
    except ValueError as error:
        assert "does not recognize this architecture" in str(error)
        return None
    assert not report["missing_keys"]
    processor = transformers.AutoProcessor.from_pretrained(folder, padding_side="right")
    # Fine-tuning pads on the left, and reads the last position.
    long = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")(
        [("a b " * 400, "c d " * 400), ("a", "b")],
        max_length=512,
        truncation=True,
        padding=True,
        return_tensors="pt",
    )
    assert long["attention_mask"][1, -1]
    body = transformers.AutoModel.from_pretrained(folder)
    states = body(input_ids=long["input_ids"], attention_mask=long["attention_mask"])[0]
    assert states.shape[1] == 512
    assert states[:, -1].isfinite().all()
    return score(network.eval(), processor, backend, sentences)


if __name__ == "__main__":
    texts = json.loads(sys.argv[1])
    found = {each: check(*each.rsplit(":", 1), texts) for each in sys.argv[2:]}
    print(json.dumps({"version": transformers.__version__, "scores": found}))
