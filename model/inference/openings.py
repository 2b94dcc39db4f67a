"""Where a text with no prompt starts, which depends on the kind of data that the model learned."""

from pathlib import Path

from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import UsageError


def opening_ids(model: Model) -> list[int]:
    """What stands for an empty prompt, since a network needs one token to go on from."""
    specials = model.tokenizer.specials
    marks = [[id] for id in (specials.bos, specials.eos) if id is not None]
    if marks and learned_documents(model):
        # Each item of a list follows a start token. Any other document follows the last one's end.
        return marks[0] if learned_a_list(model) else marks[-1]
    new_line = model.tokenizer.encode("\n")
    # A model trained on one long text has hardly seen the mark between documents.
    for ids in [new_line, *marks] if model.training else [*marks, new_line]:
        if ids:
            return ids[-model.config.context :]
    raise UsageError(f"{model.name} has no token to begin a text with. Give it a prompt.")


def learned_conversations(model: Model) -> bool:
    return bool(model.training.get("data", {}).get("format") == "conversations")


def learned_a_list(model: Model) -> bool:
    return bool(model.training.get("data", {}).get("format") == "lines")


def learned_documents(model: Model) -> bool:
    """Whether tfm trained the model on rows, records or items, rather than on one long text."""
    data = model.training.get("data", {})
    if "base_learned_documents" in data.get("details", {}):  # tuned on preferences or rewards
        return bool(data["details"]["base_learned_documents"])
    if "documents" in data:
        return bool(data["documents"] > 1)
    # The first version of the run format has no count of documents.
    tables = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")
    given = model.training.get("given", {})
    return (
        bool(given.get("separator") or given.get("field"))
        or given.get("input_format") not in (None, "text")
        or any(
            suffix in tables for path in data.get("sources", ()) for suffix in Path(path).suffixes
        )
    )
