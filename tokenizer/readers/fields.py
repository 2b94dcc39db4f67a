"""Fields by their names, and what a field holds: words, a verdict, or only an id or a date."""

import enum
import functools
import re
import statistics
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, Literal


class Holds(enum.Enum):
    """What a field holds, which decides whether it may be left out."""

    WORDS = enum.auto()
    VERDICT = enum.auto()  # a label, a score, or yes and no
    CATEGORY = enum.auto()  # such as a topic or a language
    SPLIT = enum.auto()  # says whether the record is for training, validation or testing
    CONSTANT = enum.auto()  # the same few words in every record
    REPEAT = enum.auto()  # only what other fields say too
    BOOKKEEPING = enum.auto()  # an id, a date, a count or a credit
    NOTHING = enum.auto()


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# A field is known by the last word of its name: "review_id" is an id, and "id_text" is not.
_IDS = _words("id ids uuid guid uid hash md5 sha1 sha256 url uri link path file filename slug dump")
_DATES = _words("date time timestamp datetime created updated modified published at")
_COUNTS = _words("""
    idx ind index no nr number num row key unnamed year month day version doi isbn
    count length len size tokens words chars bytes start end offset page line turn position
""")
_CREDITS = _words("""
    author authors artist poet writer user username annotator contributor by publisher model
    license licence copyright attribution credit credits
""")
_ORIGINS = _words("source sources origin dataset corpus site")
_ORIGIN_NAMES = (["set", "name"], ["dataset", "name"], ["source", "name"])
_CATEGORIES = _words("""
    category categories topic topics type kind tag tags domain subject task genre section
    difficulty level lang language locale intent
""")
_VERDICTS = _words("""
    label labels class score scores rating ratings reward stars grade rank vote votes upvotes
    weight quality verdict sentiment feedback correct winner preference preferred
""")
GOOD = _words(
    "true yes y 1 1.0 good correct right accepted approved ok pass thumbs_up 👍 desirable"
)
BAD = _words("false no n 0 0.0 -1 bad incorrect wrong rejected fail thumbs_down 👎 undesirable")
_JUDGEMENTS = _words("bad incorrect wrong rejected negative poor spam unsafe toxic harmful")

SplitName = Literal["train", "valid", "test"]
SPLIT_WORDS: dict[str, SplitName] = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["valid", "validation", "val", "dev", "eval", "evaluation"], "valid"),
    **dict.fromkeys(["test", "testing", "heldout", "holdout"], "test"),
}
_SPLIT_FIELDS = _words("split set subset partition")

NUMBER = re.compile(r"[\d\s.,:/+-]++(?:[eE][+-]?\d+)?")  # or a date
_DATE = re.compile(
    r"\d{1,4}([-/.])\d\d?\1\d{1,4}(?:[T ][\d:.+Z -]+(?:[AP]M|UTC)?)?|\d\d?:\d\d[\d:.]*"
)
_CODE = re.compile(r"(?a)[\w.:/#@-]*\d[\w.:/#@-]*+")  # such as "doc-17" or a hash
_CREDIT = re.compile(r"CC[- ]BY|CC0|©|(?i:attribution|copyright)|^(?:https?://|www\.)\S+$")
_SENTENCE = re.compile(r"[.!?。！？]$|(?:\b[a-z]+ ){2}[a-z]")  # names are written with capitals
# Chinese and Japanese have about two characters to a word, and Thai about four. A run of katakana
# is one word.
WORD = re.compile(r"[\u30a0-\u30ff]+|[\u3040-\u9fff]{1,2}|[\u0e00-\u0eff]{1,4}|\S+")
_FEW_WORDS = 4  # a label or an id has at most so many, on average, and a category half as many
_JUDGED = 2000  # characters of a value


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


def find_named(names: Sequence[str], wanted: Sequence[str]) -> list[str]:
    """The names that are wanted, the most wanted first. The end of a path will do too.

    >>> find_named(["meta.text", "Body", "id"], ["text", "body"])
    ['Body', 'meta.text']
    """
    names, wanted = list(filter(could_be_name, names)), list(map(fold, wanted))
    names = [name for name in names if fold(name) in wanted or "." in name]  # the rest cannot be
    whole = [name for one in wanted for name in names if fold(name) == one]
    nested = [name for one in wanted for name in names if one in _path_ends(name)]
    return list(dict.fromkeys(whole + nested))


def is_inside(name: str, path: str) -> bool:
    """Whether the field `name` is the one at `path`, or lies below it."""
    parts = name.split(".")
    starts = (".".join(parts[:count]) for count in range(1, len(parts) + 1))
    return any(fold(start) == fold(path) for start in starts)


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value != value or value in ([], {})  # pandas writes NaN for nothing


def texts_in(value: Any) -> Iterator[str]:
    """Every string in a value, however deep it lies."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, bool):
        yield str(value).lower()
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)


def what_it_holds(name: str, values: Sequence[Any]) -> Holds:
    """Judge a field by its name and by its values that are not empty.

    A field that is not known to be harmless counts as words or as a verdict.

    >>> what_it_holds("created_at", ["Monday", "Friday"]).name
    'BOOKKEEPING'
    >>> what_it_holds("helpful", ["5", "2", "5"]).name
    'VERDICT'
    """
    cells = _cells(values)
    if not cells:
        return Holds.NOTHING
    words, size, different = _name_words(name), mean_words(values), len(set(cells))
    is_number_of = words[-1] in ("id", "idx", "index", "no", "num", "number") and len(words) > 1
    if is_number_of and words[-2] in _VERDICTS | _CATEGORIES and different <= len(cells) / 2:
        return Holds.VERDICT if words[-2] in _VERDICTS else Holds.CATEGORY  # such as "label_id"
    last, is_short = words[-1], size <= _FEW_WORDS
    splits = list(map(split_named, cells))
    if is_short and (all(splits) or (last in _SPLIT_FIELDS and any(splits))):
        return Holds.SPLIT
    if _is_bookkeeping(last, cells, size):
        return Holds.BOOKKEEPING
    is_worded, answers = has_letters(cells), {cell.lower() for cell in cells}
    if (is_short or not is_worded) and (_VERDICTS.intersection(words) or answers & _JUDGEMENTS):
        return Holds.VERDICT
    if answers <= GOOD | BAD and (different > 1 or is_worded):
        return Holds.VERDICT
    is_single = is_short and not any(isinstance(value, list | dict) for value in values)
    if is_single and different == 1 and (len(cells) > 1 or not is_worded):
        return Holds.CONSTANT
    if not is_worded:
        return Holds.BOOKKEEPING if _are_row_numbers(cells) else Holds.VERDICT
    if different == len(cells) and all(map(_CODE.fullmatch, cells)):
        return Holds.BOOKKEEPING
    if is_short and (last in _ORIGINS or words[-2:] in _ORIGIN_NAMES) and not _are_sentences(cells):
        # Beside a "target", a "source" that never repeats is one half of a pair.
        return Holds.BOOKKEEPING if different <= len(cells) / 2 else Holds.CATEGORY
    return Holds.CATEGORY if size <= _FEW_WORDS / 2 and last in _CATEGORIES else Holds.WORDS


def split_named(value: object) -> SplitName | None:
    """The split that a cell names.

    >>> split_named("Dev"), split_named("test_sft"), split_named("Test of Time")
    ('valid', 'test', None)
    """
    return SPLIT_WORDS.get(str(value).strip().lower().partition("_")[0])


def mean_words(values: Sequence[Any]) -> float:
    return statistics.fmean([len(WORD.findall(cell)) for cell in _cells(values)] or [0])


def has_letters(cells: Sequence[str]) -> bool:
    """Whether these are words. A column of numbers stays one despite a few "n/a"."""
    worded = sum(any(map(str.isalpha, cell)) and not NUMBER.fullmatch(cell) for cell in cells)
    return worded > len(cells) / 3


def show_field(name: str) -> str:
    """A field's name for a message. Columns without a header are named by their numbers."""
    return f"column {name}" if name.isdecimal() else f"'{name[:60]}'"


def show_fields(names: Sequence[str], most: int = 20) -> str:
    shown = ", ".join(map(show_field, names[:most]))
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def _cells(values: Sequence[Any]) -> list[str]:
    cells = (" ".join(texts_in(value))[:_JUDGED].strip() for value in values)
    return [cell for cell in cells if cell]


def _is_bookkeeping(word: str, cells: list[str], size: float) -> bool:
    """`word` is the last of the field's name, and `size` the mean number of words in its cells."""
    if all(len(cell) < 300 and _CREDIT.search(cell) for cell in cells):
        return True
    if all(map(_DATE.fullmatch, cells)):
        return True
    if word in _COUNTS:
        return not has_letters(cells) or all(map(_CODE.fullmatch, cells))
    is_named = word in _IDS or word in _DATES or word in _CREDITS or word in _SPLIT_FIELDS
    return is_named and size <= 2 * _FEW_WORDS and not _are_sentences(cells)


def _are_row_numbers(cells: list[str]) -> bool:
    """Whole numbers that never repeat, and that are in order or too long to be scores."""
    if len(set(cells)) < len(cells) or not all(c.isdecimal() and len(c) < 40 for c in cells):
        return False
    numbers = list(map(int, cells))
    return min(numbers) >= 10_000 or sorted(numbers) in (numbers, numbers[::-1])


def _are_sentences(cells: Sequence[str]) -> bool:
    return sum(_SENTENCE.search(cell) is not None for cell in cells) > len(cells) / 2


def _name_words(name: str) -> list[str]:
    """The words of a name such as "createdAt" or "Unnamed: 0", without its numbers."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return [word for word in re.findall(r"[^\W_]+", spaced) if not word.isdecimal()] or [""]


@functools.lru_cache(maxsize=4096)
def _path_ends(name: str) -> tuple[str, ...]:
    if not re.fullmatch(r"\w[\w -]*(?:\.\w[\w -]*)+", name):
        return ()
    parts = name.split(".")
    return tuple(fold("".join(parts[start:])) for start in range(1, len(parts)))
