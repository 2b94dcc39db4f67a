"""Reading test data as a run read its training data. No torch, so a bad file is refused at once."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from tfm.tokenizer.common.notices import Notify
from tfm.tokenizer.corpus import Corpus
from tfm.tokenizer.readers.settings import ReadSettings

_RECORDS = {".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".tab"}  # also before .gz and the like


def read_as_trained(
    files: Sequence[Path], reading: ReadSettings, training: dict[str, Any], notify: Notify
) -> Corpus:
    """Open test data in the format that a run recorded in `training`, unless the user names one."""
    recorded, given = training.get("data", {}).get("format"), training.get("given", {})
    if recorded in ("text", "lines") and not (reading.input_format or reading.field):
        records = all(_RECORDS & set(map(str.lower, file.suffixes)) for file in files)
        if given.get("input_format") == "text":
            reading = dataclasses.replace(reading, input_format="text")
        elif records and given.get("field"):
            reading = dataclasses.replace(reading, field=given["field"])
            notify(f"Reading the field '{reading.field}', as in training. To change it: --field.")
    lists: Literal["always", "never"] = "always" if recorded == "lines" else "never"
    corpus = Corpus(files, reading, notify, lists=lists, legacy=bool(training) and not recorded)
    if corpus.kind == "lines" and not reading.input_format:
        notify("Scoring each line as an item, as in training. Otherwise give --input-format text.")
    return corpus
