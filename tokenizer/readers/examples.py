"""A file of records, matched to a layout by its first records and then read as examples."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn

from tfm.tokenizer.common.errors import NotTextError, TfmError
from tfm.tokenizer.readers import refusals
from tfm.tokenizer.readers.fields import (
    Holds,
    SplitName,
    find_named,
    fold,
    is_empty,
    is_inside,
    mean_words,
    show_field,
    show_fields,
    split_named,
)
from tfm.tokenizer.readers.formats import read_records
from tfm.tokenizer.readers.known_layouts import KNOWN
from tfm.tokenizer.readers.layout import Example, Layout, Match, Role
from tfm.tokenizer.readers.matching import Fit, Sample, best_fit
from tfm.tokenizer.readers.records import Record, unnest, with_item
from tfm.tokenizer.readers.source import Source

_JUDGED = 100  # records, by which a file's layout is chosen
_DEEPEST = 5  # lists inside lists that are opened; SQuAD has four
_PLAIN = (["text"], ["prompt"], ["1"], ["source", "target"], ["1", "2"])  # need no notice
# Later records may show that such a field matters after all.
_UNPROVEN = (Holds.NOTHING, Holds.CONSTANT, Holds.REPEAT)


class Examples:
    """The examples in one file, in one of the `layouts`. It can be read many times.

    If `strict`, they will be learned or scored, so no field that matters may be left over.
    """

    def __init__(
        self, source: Source, format: str, layouts: Sequence[Layout], strict: bool = True
    ) -> None:
        self.source, self._format, self._layouts, self._strict = source, format, layouts, strict
        self._known = KNOWN if strict else ()
        flags = {role.flag for layout in (*layouts, *self._known) for role in layout.roles}
        values = {flag: getattr(source.settings, flag) for flag in flags if flag}
        self._flags = {flag: value for flag, value in values.items() if value}
        self._lists: list[str] = []  # the paths of the lists whose items are the records
        self._ignored: dict[str, None] = {}  # the fields that --ignore-fields has taken out
        self._is_checked = False
        self._fit = self._match()
        self._split_field = self._fit.split_field() if self._fit else None

    @property
    def match(self) -> Match | None:
        """None if the file has no records."""
        if self._fit is None:
            return None
        used = {role: tuple(names) for role, names in self._fit.used.items()}
        left = [] if self._fit.layout.takes_others else list(self._fit.left_over())
        return Match(self._fit.layout, used, (*left, *self._ignored))

    @property
    def layout(self) -> Layout | None:
        return self._fit.layout if self._fit else None

    @functools.cached_property
    def splits(self) -> set[SplitName]:
        """The splits of its records, if a field such as "split" says which each is in."""
        return set(map(self.split_of, self)) if self._split_field else set()

    def split_of(self, example: Example) -> SplitName:
        return split_named(example.record.get(self._split_field or "")) or "train"

    def announce(self, keeps_others: bool = False) -> None:
        """Say which fields are read, unless the user chose them or there is no choice.

        With `keeps_others`, the caller may pass the other fields on, so none is "left out".
        """
        fit, match = self._fit, self.match
        if not (fit and match) or fit.is_settled:
            return
        used, kind = fit.fields(), fit.layout.name
        if kind in ("text", "pairs") and not match.left_out and list(map(fold, used)) in _PLAIN:
            return
        what = show_fields(used)
        if kind == "pairs":
            what = f"pairs from {show_field(used[0])} to {show_field(used[-1])}"
        elif kind == "conversations":
            what += " as conversations"
        fate = " as the prompt, and not" if keeps_others else ", and leaving out"
        left = f"{fate} {show_fields(match.left_out, 8)}" if match.left_out else ""
        flags = "--source-field and --target-field" if kind == "pairs" else "--field"
        self.source.notify(
            f"{self.source.name}: reading {what}{left}. To change that, give {flags}."
        )

    def __iter__(self) -> Iterator[Example]:
        if (fit := self._fit) is None:
            return
        records = self._records()
        judged = {name for name, holds in fit.left_over().items() if holds not in _UNPROVEN}
        while batch := list(itertools.islice(records, _JUDGED)):
            if not self._is_checked:
                self._check(fit, batch, judged)
            roles = [(role, fit.used.get(role.name, [])) for role in fit.layout.roles]
            roles = [(role, names) for role, names in roles if names]
            used = frozenset(fit.fields())
            for record in batch:
                yield Example(record.where, _values(record, roles), record.fields, used)
        self._is_checked = True

    def _records(self) -> Iterator[Record]:
        records = read_records(self.source, self._format, self._layouts, self._known)
        for path in self._flags.values():
            if any(map(str.isdecimal, path[1:])):
                records = with_item(records, path)
        for path in self._lists:
            records = unnest(self._without_ignored(records), path)
        return self._without_ignored(records)

    def _without_ignored(self, records: Iterator[Record]) -> Iterator[Record]:
        paths = self.source.settings.ignored_fields

        def without(record: Record) -> Record:
            names = list(record.fields)
            ignored = [name for name in names if any(is_inside(name, path) for path in paths)]
            self._ignored |= dict.fromkeys(ignored + find_named(names, paths))
            kept = {name: record.fields[name] for name in names if name not in self._ignored}
            return Record(record.where, kept)

        return map(without, records) if paths else records

    def _match(self) -> Fit | None:
        """Match the records as they are. Failing that, open the list that holds most words."""
        sample = self._sample()
        if not sample.rows:
            return None
        is_lone_value = self._format == "jsonl" and len(sample.rows) == 1
        # What stands beside the list in {"description": ..., "rows": [...]} is about the file.
        about = [n for n in sample.names if is_lone_value and not _is_list(sample, n)]
        best = None
        for _ in range(_DEEPEST):
            fit = self._fit_of(sample)
            if fit and (not self._lists or self._uses_list(fit, is_lone_value)):
                best = fit
                if not fit.lost(self._strict):
                    if fit.layout in self._layouts:
                        return fit
                    break
            if (path := self._list_to_open(sample, fit)) is None:
                break
            self._lists.append(path)
            sample = self._sample(about)
        # Among other files, a lone JSON value is settings or an index rather than data.
        kind = NotTextError if is_lone_value and len(sample.rows) < 10 else TfmError
        raise kind(self._explain(best, sample))

    def _sample(self, harmless: Sequence[str] = ()) -> Sample:
        rows = [fields for _, fields in itertools.islice(self._records(), _JUDGED)]
        return Sample(rows, harmless, self._lists[-1] if self._lists else "")

    def _fit_of(self, sample: Sample) -> Fit | None:
        given = {flag: _find_given(sample, name) for flag, name in self._flags.items()}
        found = {flag: name for flag, name in given.items() if name is not None}
        if len(set(found.values())) < len(given):
            return None
        return best_fit(sample, self._layouts, self._known, found)

    def _uses_list(self, fit: Fit, is_lone_value: bool) -> bool:
        """Whether the opened list gives a required role. Tags or tokens are no guess for one."""
        path = self._lists[-1]
        inside = [name for name in fit.fields(fit.layout.required) if is_inside(name, path)]
        return bool(inside) and (is_lone_value or path not in fit.guessed)

    def _list_to_open(self, sample: Sample, fit: Fit | None) -> str | None:
        names = fit.lost(self._strict) if fit else sample.names
        # Lists that lie side by side would give every item of one with every item of the other.
        inner = (n for n in names or sample.names if not sample.path or is_inside(n, sample.path))
        lists = [n for n in inner if _is_list(sample, n) and fold(n) not in ("label", "labels")]
        wanted = self._flags.values()
        named = [name for name in lists if any(is_inside(path, name) for path in wanted)]
        return max(named or lists, key=lambda name: mean_words(sample.values(name)), default=None)

    def _check(self, fit: Fit, batch: list[Record], judged: set[str]) -> None:
        """Judge the fields that the first records did not have, or said too little about."""
        names = {name for _, fields in batch for name in fields} - judged - set(fit.fields())
        first = fit.sample.rows[0]
        changed = [
            record
            for record in batch
            for name in names
            if not is_empty(value := record.fields.get(name)) and value != first.get(name)
        ]
        if not changed or fit.is_settled:
            return
        rows = [first, *fit.sample.rows[1:3], *(fields for _, fields in batch)]
        later = Fit(fit.layout, Sample(rows, [*fit.sample.harmless, *judged]), fit.used)
        for role in fit.layout.roles:
            later.fill_by_name(role)
        if later.lost(self._strict):
            raise TfmError(self._explain(later, later.sample))
        left = later.left_over()
        judged.update(name for name in names if left.get(name, Holds.NOTHING) not in _UNPROVEN)
        for name in names.intersection(left).difference(fit.sample.names):
            self.source.notify(f"{self.source.name}: {show_field(name)} is left out.")

    def _explain(self, fit: Fit | None, sample: Sample) -> str:
        for flag, name in self._flags.items():
            if fit is None and _find_given(sample, name) is None:
                return refusals.no_such_field(self.source.name, sample, flag, name)
        if fit is None:
            return refusals.no_layout(self.source.name, sample, self._layouts)
        if fit.layout not in self._layouts:
            return refusals.other_layout(self.source.name, fit, self._layouts)
        return refusals.fields_lost(self.source.name, sample, fit, fit.lost(self._strict))


def _values(record: Record, roles: Iterable[tuple[Role, list[str]]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for role, names in roles:
        found: list[Any] = []
        for name in names:
            if not is_empty(value := record.fields.get(name)):
                if not role.accepts(value) or (found and not role.several):
                    _refuse_value(record, name, role)
                found.append(str(value).lower() if isinstance(value, bool) else value)
        if found:
            values[role.name] = found if role.several else found[0]
        elif not role.optional:
            values[role.name] = ""
    return values


def _refuse_value(record: Record, name: str, role: Role) -> NoReturn:
    raise TfmError(
        f"{record.where}: {show_field(name)} holds {str(record.fields[name])[:60]!r}, which cannot "
        f"be the {role.name} as it is in the other records. Mend the record, or remove it."
    )


def _find_given(sample: Sample, wanted: str) -> str | None:
    """The field that the user gave: by its name, the end of its path, or its number from 1."""
    found = [wanted] if wanted in sample.names else find_named(sample.names, [wanted])
    if not found and wanted in [str(number + 1) for number in range(len(sample.names))]:
        found = [sample.names[int(wanted) - 1]]
    is_ambiguous = found and fold(found[0]) != fold(wanted) and len(found) > 1
    return None if not found or is_ambiguous or _is_list(sample, found[0]) else found[0]


def _is_list(sample: Sample, name: str) -> bool:
    values = sample.values(name)
    return sum(isinstance(value, list) for value in values) > len(values) / 2
