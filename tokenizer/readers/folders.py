"""The files in a folder: which are data, and which belong to its validation or test split."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tfm.tokenizer.readers.fields import SPLIT_WORDS, SplitName
from tfm.tokenizer.readers.formats import CODE_SUFFIXES

_SURE_WORDS = ("val", "valid", "validation", "test")  # splits even with no "train" beside them
_JOINED = re.compile(r"\b(?:news)?(train|test|dev|valid)(?:data|set)?(?![a-z])")  # "testset2016"
_SHARD = re.compile(r"\d+|of|part|shard|set|data|split|[0-9a-f]{16,}")
# A run, finished or not, may lie inside the folder that it is trained on, and is no part of it.
_MODEL_SIGNS = ("model.safetensors", ".preparing", ".unsaved")
_ABOUT_THE_DATA = re.compile(
    r"(?:read_?me|licen[cs]e|copying|citation|changelog|notice|data_?(?:set_?)?card)"
    r"(?:[._-](?:[a-z]{2}|mit|apache|code|data))?(?:\.(?:md|txt|rst|cff|bib))?"
    r"|(?:dataset_infos?|dataset_dict|state|dataset-metadata)\.json|cache-\w+\.arrow|_success"
    r"|sample_?submission\.csv"
)
_LABELS = ("pos", "neg", "positive", "negative", "neutral", "spam", "ham")
_TABLES = re.compile(r"\.(?:jsonl?|ndjson|csv|tsv|tab|parquet|arrow|feather|xlsx)(?:\.\w+)?$")


class _SplitInName(NamedTuple):
    word: str  # such as "dev"
    rest: tuple[str, ...]  # the name's other words
    leads: bool  # the name begins with the word, and has no spaces as a title would


def walk(folder: Path) -> Iterator[Path]:
    """Everything below, in an order that is the same on any system. Links are not entered."""
    for path in sorted(folder.iterdir(), key=lambda path: os.fsencode(path.name)):
        ordinary = path.is_dir() and not path.is_symlink() and not path.name.startswith(".")
        if ordinary and not any((path / name).exists() for name in _MODEL_SIGNS):
            yield from walk(path)
        else:
            yield path


def about_the_data(files: Sequence[Path]) -> list[Path]:
    """The README, the licence and the like. Among other documents or code they are data too."""
    about = [path for path in files if _ABOUT_THE_DATA.fullmatch(path.name.lower())]
    rest = [path for path in files if not _ABOUT_THE_DATA.fullmatch(path.name.lower())]
    tables = [path for path in rest if _TABLES.search(path.name.lower())]
    scripts = [path for path in rest if CODE_SUFFIXES.fullmatch(path.suffix)]
    pages = [path for path in rest if path.suffix in (".md", ".rst")]
    if tables and len(tables) >= len(scripts + pages):
        return about + scripts  # such as the one that downloads the data
    return about if rest and not (scripts or pages) else []


def find_splits(files: Sequence[Path], folder: Path | None) -> dict[Path, SplitName]:
    """The split of each file that has one, by its name or that of a subfolder.

    "test.csv", "test/a.txt" and "test-00000-of-00002.parquet" are test files by themselves.
    "news_test.csv" is one beside "news_train.csv", and "test_2016_news.csv" beside any name that
    begins with "train". "The Test of Time.txt" is a book.
    Without a `folder`, the user has named the files, and only a training file makes a split.
    """
    named = {}
    for path in files:
        parts = path.relative_to(folder).parts if folder else path.parts[-2:]
        if not CODE_SUFFIXES.fullmatch(path.suffix) and (found := _split_in_name(parts)):
            named[path] = found
    training = [name for name in named.values() if SPLIT_WORDS[name.word] == "train"]
    partners, any_leads = {name.rest for name in training}, any(name.leads for name in training)
    return {
        path: SPLIT_WORDS[word]
        for path, (word, rest, leads) in named.items()
        if rest in partners
        or (leads and any_leads)
        or (folder and not rest and word in _SURE_WORDS)
    }


def label_folders(files: Iterable[Path]) -> list[str]:
    """The names of these files' folders, if they sort the files by a verdict."""
    names = sorted({path.parent.name for path in files if path.parent.name.lower() in _LABELS})
    return names if len(names) > 1 else []


def is_within(path: Path, other: Path) -> bool:
    """Whether a file is `other` under any name, or lies in that folder."""
    if not (path.exists() and other.exists()):
        return False
    return path.samefile(other) or path.resolve().is_relative_to(other.resolve())


def _split_in_name(parts: Sequence[str]) -> _SplitInName | None:
    """Of the first part of a path that has a split's word in it."""
    *folders, name = parts or ["."]  # the path "." has no parts
    stem = re.sub(r"(?:\.\w+)?(?:\.(?:gz|bz2|xz))?$", "", name, count=1)
    # A suffix may be the split too, as in "news.test".
    suffix = name.removeprefix(stem) if name.removeprefix(stem + ".") in SPLIT_WORDS else ""
    for part in [*folders, stem + suffix]:
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<![0-9a-f])([a-z]+)(?=\d+\b)", r"\1 ", part)
        words = re.findall(r"[^\W_]+", _JOINED.sub(r"\1 ", spaced.lower()))
        for word in words:
            if word in SPLIT_WORDS:
                rest = tuple(w for w in words if w != word and not _SHARD.fullmatch(w))
                return _SplitInName(word, rest, leads=word == words[0] and " " not in part)
    return None
