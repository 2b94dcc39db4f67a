"""Which column or JSON field holds the text, or the two sides of a pair."""

import functools
import re
import statistics
import unicodedata
from collections.abc import Sequence
from typing import Any

from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.readers.settings import ReadSettings
from tfm.tokenizer.readers.source import Source


def _names(words: str) -> frozenset[str]:
    return frozenset(words.split())


# Within each list, an earlier set wins.
_TEXT = [_names("text"), _names("content body document article story sentence prompt message")]
_SOURCE = [
    _names("source src sourcetext sourcesentence"),
    _names("input inputs inputtext prompt question instruction query original text article from"),
]
_TARGET = [
    _names("target tgt trg targettext targetsentence"),
    _names("output outputs outputtext completion answer response reply translation summary to"),
]
_LANGUAGES = _names("""
    en de fr es it pt nl sv da fi pl cs ro hu el tr ru uk ar he fa hi zh ja ko vi th
    eng deu ger fra spa ita por nld rus zho jpn kor
    english german french spanish italian portuguese dutch swedish danish norwegian finnish polish
    czech romanian hungarian greek turkish russian ukrainian arabic hebrew persian hindi chinese
    japanese korean vietnamese thai deutsch englisch francais anglais espanol ingles
""")
_COUNTERS = _names("id idx index no nr number row key uuid unnamed0") | {""}
NUMBER = re.compile(r"[\d\s.,:/+-]++(?:[eE][+-]?\d+)?")  # or a date
_CREDIT = re.compile(r"CC[- ]BY|CC0|©|https?://|www\.|(?i:attribution|copyright|licen[cs]e)")
# Chinese and Japanese have about two characters to a word, and Thai about four. A run of katakana
# is one word.
WORD = re.compile(r"[\u30a0-\u30ff]+|[\u3040-\u9fff]{1,2}|[\u0e00-\u0eff]{1,4}|\S+")


@functools.lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """A name without what people vary: case, accents, spaces and punctuation.

    >>> fold(" Source_Text ")
    'sourcetext'
    """
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKD", name).casefold())


def could_be_name(cell: str) -> bool:
    """A sentence such as "Answer!" is never the name of a column."""
    return len(cell) < 200 and not cell.endswith((".", "!", "?"))


def text_columns(names: Sequence[str], settings: ReadSettings) -> list[int] | None:
    """The column of the text, if the names alone settle it."""
    found = _named(names, settings.field) if settings.field else _usual(names, _TEXT)
    return found if len(found) == 1 else None


def pair_columns(names: Sequence[str], settings: ReadSettings) -> list[int] | None:
    """The columns of source and target, if the names alone settle them."""
    given = (settings.source_field, settings.target_field)
    source = _named(names, given[0]) if given[0] else _usual(names, _SOURCE)
    target = _named(names, given[1]) if given[1] else _usual(names, _TARGET)
    if len(source) == len(target) == 1 and source != target:
        return source + target
    languages = _usual(names, [_LANGUAGES])
    different = len({fold(names[i]) for i in languages})
    return languages if len(languages) == different == 2 and not any(given) else None


def choose(
    source: Source, names: Sequence[str], rows: Sequence[Sequence[Any]], pair: bool
) -> list[int]:
    """The one or two columns to read, judged by their `names` and the first `rows`.

    The choice is announced, unless the user made it or it is what anyone would expect.
    """
    settings = source.settings
    flags = {"--field": settings.field}
    if pair:
        flags = {"--source-field": settings.source_field, "--target-field": settings.target_field}
    columns = (pair_columns if pair else text_columns)(names, settings)
    columns = columns or _by_content(source.name, names, rows, flags)
    chosen = [names[column].strip() for column in columns]
    usual = list(map(fold, chosen)) in (["text"], ["source", "target"])
    if not (usual or all(flags.values()) or list(names) == chosen == ["1", "2"] or len(names) == 1):
        labels = [f"column {name}" if name.isdecimal() else f"'{name}'" for name in chosen]
        what = f"pairs from {labels[0]} to {labels[1]}" if pair else labels[0]
        source.notify(f"{source.name}: reading {what}. To change that, give {' and '.join(flags)}.")
    return columns


def _by_content(
    file: str, names: Sequence[str], rows: Sequence[Sequence[Any]], flags: dict[str, str | None]
) -> list[int]:
    """A column for each flag: the one that it names, or else the one that the cells suggest."""
    cells = {
        i: texts
        for i in range(len(names))
        if (texts := [row[i][:2000] for row in rows if isinstance(row[i], str) and row[i].strip()])
    }
    if not cells and not any(flags.values()):
        raise TfmError(
            f"{file}: none of its fields ({', '.join(names[:30])[:200]}) holds a plain text. "
            f"Give each record {'one that does' if len(flags) == 1 else 'a source and a target'}."
        )
    choices = ", ".join(f"'{names[i][:40]}'" for i in list(cells)[:30]) or "none"
    given = [_given(file, names, flag, name, choices) for flag, name in flags.items()]
    rest = {i: cells[i] for i in cells if fold(names[i]) not in _COUNTERS and i not in given}
    wanted = given.count(None)
    found = _longest_text(rest) if len(flags) == 1 else _sides(names, rest, wanted)
    if wanted == 0 or len(found) == wanted == len({fold(names[i]) for i in found}):
        if wanted == 2 and _is_backwards([names[i] for i in found]):
            found.reverse()
        columns = [found.pop(0) if column is None else column for column in given]
        if len(set(columns)) == len(columns):
            return columns
    what = "text" if len(flags) == 1 else "source and target"
    plain = ", or read the file as it stands with --input-format text" * (len(flags) == 1)
    are_two_sides = len(flags) == 1 < len(found) < 4
    other_uses = are_two_sides * (
        " To train a translator, give it to --pairs. To teach chatting, name two of the fields "
        "question and answer."
    )
    raise TfmError(
        f"{file}: it is unclear where the {what} should come from. The choices are {choices}. "
        f"Choose with {' and '.join(flags)}{plain}.{other_uses}"
    )


def _longest_text(columns: dict[int, list[str]]) -> list[int]:
    """The columns with words in them, or just the one that stands out as long text.

    Lyrics beside a title have many times its words. A sentence and its translation are alike.
    """
    words = {
        i: statistics.mean(len(WORD.findall(cell)) for cell in cells)
        for i, cells in columns.items()
        if has_letters(cells)
    }
    ranked = sorted(words, key=words.__getitem__, reverse=True)
    # A word or two that keep repeating, such as "yes" and "no", are labels.
    ranked = [i for i in ranked if words[i] > 2 or _is_varied(columns[i])] or ranked
    if len(ranked) < 2 or words[ranked[0]] < max(5, 2.5 * words[ranked[1]]):
        return ranked
    longest = columns[ranked[0]]
    # One long value is the description in a file of settings, not a column.
    return ranked[:1] if len(longest) > 1 and _is_no_credit(longest) else ranked


def _sides(names: Sequence[str], columns: dict[int, list[str]], wanted: int) -> list[int]:
    """The first columns, passing over numbers, credits and labels while there are too many."""
    found = list(columns)
    if len(_usual(names, [_LANGUAGES])) > 2:  # no two of them are likelier than the others
        return found
    for is_side in (has_letters, _is_no_credit, _is_varied):
        if len(kept := [i for i in found if is_side(columns[i])]) >= wanted:
            found = kept
    return found[:wanted]


def has_letters(cells: list[str]) -> bool:
    """Whether these are words. A column of numbers stays one despite a few "n/a"."""
    worded = sum(any(map(str.isalpha, cell)) and not NUMBER.fullmatch(cell) for cell in cells)
    return worded > len(cells) / 3


def _is_no_credit(cells: list[str]) -> bool:
    """Credits are short, and each has a licence or a link."""
    return not all(len(cell) < 300 and _CREDIT.search(cell) for cell in cells)


def _is_varied(cells: list[str]) -> bool:
    return len(set(cells)) > len(cells) / 10


def _given(
    file: str, names: Sequence[str], flag: str, name: str | None, choices: str
) -> int | None:
    """The column that the user gave, by name or by its number from 1."""
    if name is None:
        return None
    found = _named(names, name)
    if len(found) == 1:
        return found[0]
    if name in [str(number + 1) for number in range(len(names))]:
        return int(name) - 1
    raise TfmError(
        f"{file} has {'more than one' if found else 'no'} field '{name}'. The choices are "
        f"{choices}. Give one of them, or its number, to {flag}."
    )


def _is_backwards(names: Sequence[str]) -> bool:
    return bool(_usual(names[:1], _TARGET) or _usual(names[1:], _SOURCE))


def _named(names: Sequence[str], wanted: str) -> list[int]:
    exact = [i for i, name in enumerate(names) if name == wanted]
    return exact or _usual(names, [frozenset([fold(wanted)])])


def _usual(names: Sequence[str], tiers: Sequence[frozenset[str]]) -> list[int]:
    """The columns in the best tier that has any. "translation.en" also answers to "en"."""
    short = [(i, name) for i, name in enumerate(names) if could_be_name(name)]
    for tier in tiers:
        whole = [i for i, name in short if fold(name) in tier]
        if found := whole or [i for i, name in short if _last_part(name) in tier]:
            return found
    return []


def _last_part(name: str) -> str | None:
    match = re.fullmatch(r"(?:\w+\.)+(\w+)", name)
    return fold(match[1]) if match else None
