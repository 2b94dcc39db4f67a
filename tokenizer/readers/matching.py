"""The one place where a file's fields meet the layouts that objectives declare.

The layout that leaves the fewest fields unexplained wins. If a field with words or a verdict is
left over even then, the file is refused, with the flag that settles it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tfm.tokenizer.readers.fields import (
    Holds,
    find_named,
    has_letters,
    is_empty,
    is_inside,
    mean_words,
    texts_in,
    what_it_holds,
)
from tfm.tokenizer.readers.layout import Layout, Role
from tfm.tokenizer.readers.messages import is_turns
from tfm.tokenizer.readers.records import Fields

_MAX_FIELDS = 1000  # that are compared with layouts
# A field is clearly the text if it has five words or more, and this many times as many as any
# other. Lyrics beside a title do; a sentence beside its translation does not.
_STANDS_OUT = 2.5
# The order in which fields are guessed to fill a role.
_LIKELY = [Holds.WORDS, Holds.CATEGORY, Holds.VERDICT, Holds.CONSTANT, Holds.BOOKKEEPING]


class Sample:
    """Some records of a file, by field. The fields in `harmless` need no role.

    If the records are the items of a nested list, `path` is that list's.
    """

    def __init__(
        self, rows: Sequence[Fields], harmless: Sequence[str] = (), path: str = ""
    ) -> None:
        self.rows, self.path = rows, path
        self.names = list(dict.fromkeys(name for row in rows for name in row))[:_MAX_FIELDS]
        self.harmless = harmless
        self._holds: dict[str, Holds] = {}

    def values(self, name: str) -> list[Any]:
        return [row[name] for row in self.rows if not is_empty(row.get(name))]

    def holds(self, name: str) -> Holds:
        if name not in self._holds:
            self._holds[name] = what_it_holds(name, self.values(name))
        return self._holds[name]

    def suits(self, name: str, role: Role) -> bool:
        values = self.values(name)
        return sum(map(role.accepts, values)) >= max(1, len(values) / 2)

    def occur_together(self, name: str, others: Sequence[str]) -> bool:
        rows = (row for row in self.rows if not is_empty(row.get(name)))
        return any(not is_empty(row.get(other)) for row in rows for other in others)


@dataclass
class Fit:
    """One layout laid over a sample."""

    layout: Layout
    sample: Sample
    used: dict[str, list[str]] = field(default_factory=dict)  # the fields of each role
    guessed: list[str] = field(default_factory=list)
    is_settled: bool = False  # the user has named every field, so the others are not wanted

    def fields(self, roles: Sequence[Role] | None = None) -> list[str]:
        return [
            name for role in roles or self.layout.roles for name in self.used.get(role.name, [])
        ]

    def left_over(self) -> dict[str, Holds]:
        """What each field that fills no role holds."""
        used, ignored = self.fields(), find_named(self.sample.names, self.layout.ignores)
        harmless = {*ignored, *self.sample.harmless}
        left = {}
        for name in self.sample.names:
            if name in used:
                continue
            if self.is_settled or self.layout.takes_others or name in harmless:
                left[name] = Holds.BOOKKEEPING
            elif self.sample.holds(name) is Holds.WORDS and self._repeats(name):
                left[name] = Holds.REPEAT
            else:
                left[name] = self.sample.holds(name)
        return left

    def lost(self, strict: bool) -> list[str]:
        """The fields that would be dropped on a guess.

        Unless `strict`, nothing is learned, and all that matters is that a guessed text is clear.
        """
        left = self.left_over()
        if strict:
            matter = [Holds.WORDS, Holds.VERDICT]
            # Beside a lone text, a category may be its label, and a part of it its summary.
            if len(self.layout.roles) == 1:
                matter += [Holds.CATEGORY, Holds.REPEAT]
            return [name for name, holds in left.items() if holds in matter]
        if not self.guessed or self.fields(self.layout.required) != self.guessed:
            return []
        words = mean_words(self.sample.values(self.guessed[0]))
        return [
            name
            for name, holds in left.items()
            if holds in (Holds.WORDS, Holds.CATEGORY)
            and words < max(5, _STANDS_OUT * mean_words(self.sample.values(name)))
        ]

    def split_field(self) -> str | None:
        return next((n for n in self.left_over() if self.sample.holds(n) is Holds.SPLIT), None)

    def fill_by_name(self, role: Role) -> None:
        """Give a role the free fields that have one of its names."""
        for name in find_named(self.sample.names, role.fields):
            own = self.used.get(role.name, [])
            if name in self.fields() or not self.sample.suits(name, role):
                continue
            is_chat = is_turns(self.sample.values(name)[0])
            if role.optional and (self._repeats(name) if is_chat else self._joins_others(name)):
                continue
            # Records may spell one field in different ways, so long as none has two of them.
            if role.several or not self.sample.occur_together(name, own):
                self.used[role.name] = [*own, name]

    def fill_by_content(self) -> None:
        """Give the roles that may be guessed the likeliest free fields, from left to right."""
        for role in self.layout.required:  # a "text" that is empty so far still is the text
            empty = [
                n for n in find_named(self.sample.names, role.fields) if not self.sample.values(n)
            ]
            if role.guess and role.accepts("") and empty:
                self.used.setdefault(role.name, empty[:1])
        roles = [r for r in self.layout.roles if r.guess and r.name not in self.used]
        needed = sum(not role.optional for role in roles)
        sample = self.sample
        taken = [*self.fields(), *sample.harmless, *find_named(sample.names, self.layout.ignores)]
        free = [
            n for n in sample.names if n not in taken and any(sample.suits(n, r) for r in roles)
        ]
        # Dates or numbers may be one side of a pair, but beside a named field they are only ids.
        likely = _LIKELY if all(r.guess for r in self.layout.required) else _LIKELY[:-1]
        free = [name for name in free if sample.holds(name) in likely]
        inside = [name for name in free if sample.path and is_inside(name, sample.path)]
        free = inside if len(inside) >= max(needed, 1) else free
        free.sort(key=lambda name: _LIKELY.index(sample.holds(name)))
        worded = [name for name in free if sample.holds(name) is Holds.WORDS]
        if len(self.layout.required) == 1 == needed:  # a lone text is the longest one
            lettered = [n for n in free if has_letters(list(texts_in(sample.values(n))))]
            free = sorted(worded or lettered, key=lambda name: -mean_words(sample.values(name)))
        chosen = free[: max(needed, min(len(roles), len(worded)))]
        for role in roles:
            suited = [name for name in sample.names if name in chosen and sample.suits(name, role)]
            if suited:
                self.used[role.name] = suited[:1]
                self.guessed.append(suited[0])
                chosen.remove(suited[0])

    def is_complete(self) -> bool:
        """Whether at least half of the records have each required role."""
        for role in self.layout.required:
            names = self.used.get(role.name, [])
            having = sum(any(name in row for name in names) for row in self.sample.rows)
            if having < len(self.sample.rows) / 2 and not (names and self.is_settled):
                return False
        return True

    def _repeats(self, name: str) -> bool:
        """Whether the fields in use say all that this one does, as "messages" do for "prompt"."""
        used = self.fields()

        def is_said(row: Fields) -> bool:
            said = "\n".join(texts_in([row.get(other) for other in used]))
            return all(text.strip() in said for text in texts_in(row.get(name)))

        return all(map(is_said, self.sample.rows)) or self._joins_others(name)

    def _joins_others(self, name: str) -> bool:
        """Whether a field is the required ones joined by a template, as Alpaca's "text" is."""
        required = self.fields(self.layout.required)

        def joins(row: Fields) -> bool:
            parts = [text for other in required for text in _contents(row.get(other))]
            whole = "\n".join(texts_in(row[name]))
            return len(parts) > 1 and all(part.strip() in whole for part in parts)

        return all(joins(row) for row in self.sample.rows if not is_empty(row.get(name)))


def best_fit(
    sample: Sample, offered: Sequence[Layout], known: Sequence[Layout], given: dict[str, str]
) -> Fit | None:
    """The layout that explains the sample best. It may be a `known` one that is not `offered`.

    `given` holds the fields that the user has named, by their flags.
    """
    fits = [_fit(layout, sample, given) for layout in dict.fromkeys([*offered, *known])]

    def badness(fit: Fit) -> tuple[int, ...]:
        harmless = (Holds.BOOKKEEPING, Holds.SPLIT, Holds.REPEAT, Holds.NOTHING)
        unexplained = sum(holds not in harmless for holds in fit.left_over().values())
        is_foreign = fit.layout not in offered
        is_plain_text = len(fit.layout.roles) == 1  # which almost any record can pass for
        return unexplained, is_foreign, not fit.is_settled, len(fit.guessed), is_plain_text

    return min((fit for fit in fits if fit), key=badness, default=None)


def _fit(layout: Layout, sample: Sample, given: dict[str, str]) -> Fit | None:
    if not given.keys() <= {role.flag for role in layout.roles}:
        return None
    fit = Fit(layout, sample, is_settled=all(role.flag in given for role in layout.required))
    for role in layout.roles:
        if role.flag in given:
            # Records may spell the name in different ways.
            spellings = [given[role.flag]]
            for name in find_named(sample.names, spellings):
                if not sample.occur_together(name, spellings):
                    spellings.append(name)
            fit.used[role.name] = list(dict.fromkeys(spellings))
    for role in sorted(layout.roles, key=lambda role: role.optional):
        if role.flag not in given:
            fit.fill_by_name(role)
    if not fit.is_settled:
        fit.fill_by_content()
    return fit if fit.is_complete() else None


def _contents(value: Any) -> list[str]:
    """The texts of a value. Of a message, only its longest, which is not the name of its role."""
    if isinstance(value, list):
        return [text for item in value for text in _contents(item)]
    return [max(texts_in(value), key=len, default="")]
