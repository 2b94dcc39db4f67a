"""Which column or JSON field holds the text, or the two sides of a pair."""

import functools
import re
import unicodedata
from collections.abc import Sequence

from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.readers.settings import ReadSettings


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


@functools.lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """A name without what people vary: case, accents, spaces and punctuation.

    >>> fold(" Source_Text ")
    'sourcetext'
    """
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKD", name).casefold())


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
    file: str,
    names: Sequence[str],
    rows: Sequence[Sequence[str]],
    settings: ReadSettings,
    pair: bool,
) -> list[int]:
    """The one or two columns to read, judged by their `names` and the first `rows`."""
    if found := (pair_columns if pair else text_columns)(names, settings):
        return found
    flags = {"--field": settings.field}
    if pair:
        flags = {"--source-field": settings.source_field, "--target-field": settings.target_field}
    filled = [i for i in range(len(names)) if any(row[i].strip() for row in rows)]
    choices = ", ".join(f"'{names[i][:40]}'" for i in filled[:30]) or "none"
    given = [_given(file, names, flag, name, choices) for flag, name in flags.items()]
    # What is left once the row numbers and, for a corpus, all other numbers are set aside.
    rest = [i for i in filled if fold(names[i]) not in _COUNTERS and i not in given]
    if not pair:
        rest = [i for i in rest if any(char.isalpha() for row in rows for char in row[i])]
    open_places = given.count(None)
    if open_places == 0 or len(rest) == open_places == len({fold(names[i]) for i in rest}):
        if open_places == 2 and _is_backwards([names[i] for i in rest]):
            rest.reverse()
        columns = [rest.pop(0) if column is None else column for column in given]
        if len(set(columns)) == len(columns):
            return columns
    wanted = "source and target" if pair else "text"
    plain = "" if pair else ", or read the file as it stands with --input-format text"
    raise TfmError(
        f"{file}: it is unclear where the {wanted} should come from. The choices are {choices}. "
        f"Choose with {' and '.join(flags)}{plain}."
    )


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
    short = [(i, name) for i, name in enumerate(names) if len(name) < 200]
    for tier in tiers:
        whole = [i for i, name in short if fold(name) in tier and name[-1:] not in ".!?"]
        if found := whole or [i for i, name in short if _last_part(name) in tier]:
            return found
    return []


def _last_part(name: str) -> str | None:
    match = re.fullmatch(r"(?:\w+\.)+(\w+)", name)
    return fold(match[1]) if match else None
