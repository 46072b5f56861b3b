"""SuperGLUE's MultiRC and WSC, whose inputs are spread over more than two fields."""

from collections.abc import Iterator

from syntaxjax.eval_data.rows import Cells
from syntaxjax.eval_data.tables import is_empty


def flat_rows(row: Cells) -> Iterator[Cells]:
    """Flat rows with a second text: `question_and_answer` for MultiRC, and `spans` for WSC.

    Other rows stay as they are, and so do broken ones, which then lack the columns needed.
    """
    try:
        answers = list(_multirc_answers(row))
    except (KeyError, TypeError):
        answers = [row]
    for flat in answers:
        yield _with_second_text(flat)


def _multirc_answers(row: Cells) -> Iterator[Cells]:
    for question in row["passage"]["questions"]:
        for answer in question["answers"]:
            cells = {"passage": row["passage"]["text"], "question": question["question"]}
            yield row | cells | {"answer": answer["text"], "label": answer["label"]}


def _with_second_text(row: Cells) -> Cells:
    """Hugging Face and TFDS give both tasks flat, so those are handled too."""
    if "question" in row and "answer" in row and ("passage" in row or "paragraph" in row):
        row = dict(row)
        parts = row.pop("question"), row.pop("answer")
        row["question_and_answer"] = " ".join(str(part) for part in parts if not is_empty(part))
    if isinstance(row.get("target"), dict) and "span1_text" in row["target"]:
        row = {name: value for name, value in row.items() if name != "target"} | row["target"]
    if "span1_text" in row and "span2_text" in row:
        row = dict(row)
        row["spans"] = f'Does "{row.pop("span2_text")}" refer to "{row.pop("span1_text")}"?'
    return row
