"""SuperGLUE's MultiRC and WSC, whose inputs are spread over more than two fields."""

from typing import Any

from syntaxjax.eval_data.tables import Cell, is_empty


def flat_rows(row: dict[str, Cell]) -> list[dict[str, Cell]]:
    """Flat rows with a second text: `question_and_answer` for MultiRC, and `spans` for WSC.

    Other rows stay as they are, and so do broken ones, which then lack the columns needed.
    """
    passage: Any = row.get("passage")
    try:
        answers = [
            row
            | {"passage": passage["text"], "question": question["question"]}
            | {"answer": answer["text"], "label": answer["label"]}
            for question in passage["questions"]
            for answer in question["answers"]
        ]
    except (KeyError, TypeError):
        answers = [dict(row)]
    # Hugging Face and TFDS give both tasks flat already.
    for flat in answers:
        if "question" in flat and "answer" in flat and ("passage" in flat or "paragraph" in flat):
            parts = [flat.pop("question"), flat.pop("answer")]
            flat["question_and_answer"] = " ".join(str(x) for x in parts if not is_empty(x))
        if isinstance(target := flat.get("target"), dict) and "span1_text" in target:
            del flat["target"]
            flat |= target
        if "span1_text" in flat and "span2_text" in flat:
            flat["spans"] = f'Does "{flat.pop("span2_text")}" refer to "{flat.pop("span1_text")}"?'
    return answers
