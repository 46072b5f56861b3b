"""Upgrades what earlier releases stored in a study's folder, on reading."""

from typing import Any

from syntaxjax.storage.results import StoredRequest


def upgrade_study(record: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had no labels, and no request: each run kept its own."""
    request = upgrade_request(record["request"]) if "request" in record else None
    return {"labels": {}, **record, "request": request}


def upgrade_note(note: dict[str, Any]) -> dict[str, Any]:
    """Version 1 did not say on which data and settings a run was fine-tuned."""
    tuned = {task: {"series": None, **score} for task, score in note.get("tuned", {}).items()}
    return {**note, "tuned": tuned}


def upgrade_request(record: dict[str, Any]) -> StoredRequest:
    """The earliest requests had only a limit."""
    return StoredRequest(
        limit=record["limit"],
        pairs=record.get("pairs", []),
        order=record.get("order"),
        columns=record.get("columns", []),
        pairs_hash=record.get("pairs_hash"),
        probes=record.get("probes", []),
        files=record.get("files", []),
    )
