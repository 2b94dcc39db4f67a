"""The overview, the maps and one word's attention: which heads and words each of them shows."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tfm.model.inspection.attention import links, patterns
from tfm.model.inspection.attention.findings import Finding, describe, describe_heads, describe_link
from tfm.model.inspection.attention.links import Link
from tfm.model.inspection.attention.measures import measured, measured_weights, merge_words
from tfm.model.inspection.attention.patterns import Role
from tfm.model.inspection.attention.record import AttentionRecord, raw_weights
from tfm.model.inspection.heads import WHOLE_LAYER, Head
from tfm.model.inspection.settings import AttentionSettings
from tfm.model.inspection.tokens import Span
from tfm.model.inspection.view import ViewInput
from tfm.tokenizer.common.errors import UsageError

LEADING_HEADS = 4  # as many as one screen can show with their labels
MAX_OCCURRENCES = 6  # of one word, that are drawn and that have a say in the choice of a head
MAX_RANKED = 20  # occurrences of each of two words; every pair of them is ranked


@dataclass(frozen=True)
class Overview:
    record: AttentionRecord
    roles: dict[Head, Role]
    links: list[Link]  # the most informative, each of another head
    findings: list[Finding]  # of those heads that do show something
    marked: Head | None = None
    in_full: bool = False  # it was asked for by name, so it need not fit on one screen

    def data(self) -> dict[str, Any]:
        return _derived(self.record) | {
            "roles": {str(head): role.name for head, role in self.roles.items()},
            "links": [_link(link) for link in self.links],
            "findings": _findings(self.findings),
        }


@dataclass(frozen=True)
class Maps:
    record: AttentionRecord  # every head that was considered
    labelled: list[Head]  # those that are drawn in full
    findings: dict[Head, Finding]  # of the labelled heads; none under rollout
    thumbnails: dict[Head, str] = field(default_factory=dict)  # with their roles
    window: range | None = None
    best_aligned: bool = False  # the one labelled head was chosen for that

    def data(self) -> dict[str, Any]:
        shown = [str(h) for h in self.record.weights if h in self.thumbnails or h in self.labelled]
        findings = _findings(list(self.findings.values()))
        return _derived(self.record) | {"shown": shown, "findings": findings}


@dataclass(frozen=True)
class WordAttention:
    record: AttentionRecord
    spans: list[Span]  # each occurrence of the word
    heads: list[Head]
    reverse: bool  # who looks at the word, instead of what it looks at
    runners_up: list[Head] | None = None  # if the head was chosen as the most informative
    with_mean: bool = False  # the mean of all heads is shown too

    def data(self) -> dict[str, Any]:
        shown = [str(head) for head in self.heads]
        own = {"shown": shown, "positions": self.spans, "reverse": self.reverse}
        return _derived(self.record) | own


@dataclass(frozen=True)
class Ranking:
    record: AttentionRecord
    rankings: list[list[Link]]  # for each pair of occurrences, every head's link

    @property
    def best(self) -> Link:
        return max((ranked[0] for ranked in self.rankings), key=lambda link: link.weight)

    def data(self) -> dict[str, Any]:
        return _derived(self.record) | {
            "searched": len(self.record.weights),
            "rankings": [[_link(link) for link in ranking] for ranking in self.rankings],
        }


def survey_heads(given: ViewInput, settings: AttentionSettings) -> Overview:
    kind, marked = settings.kind_in(given.config), next(iter(settings.heads_in(given.config)), None)
    whole = given.once(
        ("overview", kind, settings.measure),
        lambda: overview_of(measured_weights(given, kind, settings.measure)),
    )
    return dataclasses.replace(whole, marked=marked, in_full=settings.view is not None)


def overview_of(record: AttentionRecord) -> Overview:
    # The maps of the leading heads keep the sink of all heads, so that their captions agree.
    record = dataclasses.replace(record, first_is_sink=record.sinks != record.columns.markers)
    roles = patterns.roles(record)

    def finding(link: Link) -> Finding:
        role = roles[link.head]
        if links.is_example(record, link, role):
            return describe(record, link.head, role, link)
        return describe_link(record, role, link)

    found = links.informative_links(record, roles, LEADING_HEADS)
    clear = [
        x for x in found if links.is_strong(record, x) or links.is_example(record, x, roles[x.head])
    ]
    findings = [finding(link) for link in clear]
    if len(findings) < LEADING_HEADS:
        others = record.only(patterns.candidate_heads(record))
        taken = {link.head for link in clear}
        findings += [x for x in _token_findings(others) if x.head not in taken]
    return Overview(record, roles, found, findings[:LEADING_HEADS])


def _token_findings(record: AttentionRecord) -> list[Finding]:
    """Patterns and links between tokens, clearest first. A small model has few between words."""
    found = []
    for x in sorted(describe_heads(record).values(), key=_clarity, reverse=True):
        if x.cell or x.role.rows > 1:
            query, key = x.cell or x.role.cell
            link = Link(x.head, [query], [key], float(record.weights[x.head][query, key]))
            found.append(dataclasses.replace(x, link=link))
    return found


def captions(record: AttentionRecord, findings: Sequence[Finding]) -> dict[Head, Finding]:
    """For the maps of these heads, which show tokens where a finding may speak of words."""
    described = describe_heads(record.only(finding.head for finding in findings))
    return {x.head: described[x.head] if described[x.head].is_clear else x for x in findings}


def head_maps(given: ViewInput, settings: AttentionSettings) -> Maps:
    record = _record(given, settings)
    window, heads = settings.window_in(len(record.rows)), list(record.weights)
    chosen = bool(settings.head) or settings.layer is not None
    if record.measure == "rollout":
        return Maps(record, heads if chosen else heads[-1:], {}, window=window)
    wants_one_map = settings.view is None or window or settings.words
    if record.kind == "cross" and not chosen and wants_one_map:
        best = patterns.best_aligned(record)
        findings = describe_heads(record.only([best]), window)
        return Maps(record, [best], findings, window=window, best_aligned=True)
    if window and not chosen:
        raise UsageError("A window needs a head to draw. Add --head, such as --head 0.0.")
    if settings.head or window or len(heads) == 1:
        return Maps(record, heads, describe_heads(record, window), window=window)
    whole = overview_of(record)
    roles = {head: role.name for head, role in whole.roles.items()}
    if not chosen:
        return Maps(record, [], {}, roles)
    findings = describe_heads(record)
    ranked = sorted(findings.values(), key=_clarity, reverse=True)
    if len(heads) <= LEADING_HEADS:
        return Maps(record, [x.head for x in ranked], findings)
    leading = [x.head for x in ranked[:LEADING_HEADS] if x.is_clear] or [ranked[0].head]
    return Maps(record, leading, describe_heads(record.only(leading)), roles)


def _clarity(finding: Finding) -> tuple[bool, float]:
    """A whole pattern counts for twice as much as one link of the same weight."""
    has_pattern = bool(finding.role.rows) or finding.role.name == "alignment"
    link = finding.link.weight / 2 if finding.link else 0.0
    return finding.is_clear, finding.role.strength if has_pattern else link


def word_attention(given: ViewInput, settings: AttentionSettings) -> WordAttention | Ranking:
    record = _record(given, settings)
    _check_sides(record, settings)
    if settings.token is not None and settings.to is not None:
        queries, keys = record.rows.find(settings.token), record.columns.find(settings.to)
        pairs = [(query, key) for query in queries[:MAX_RANKED] for key in keys[:MAX_RANKED]]
        return Ranking(record, [links.rank_heads(record, query, key) for query, key in pairs])
    reverse, heads = settings.to is not None, list(record.weights)
    spans = (
        record.columns.find(settings.to) if settings.to is not None else _queries(record, settings)
    )
    if settings.heads_in(given.config):
        return WordAttention(record, spans, heads, reverse)
    if record.measure == "rollout":
        return WordAttention(record, spans, heads[-1:], reverse)
    best, *rest = links.heads_for_word(record, spans[:MAX_OCCURRENCES], reverse=reverse)
    is_blank = any(span[0] in record.rows.blanks for span in spans)
    return WordAttention(record, spans, [best], reverse, rest, with_mean=is_blank)


def _queries(record: AttentionRecord, settings: AttentionSettings) -> list[Span]:
    """The word that was asked for; or else the blanks; or else the most informative word."""
    tokens = record.rows
    if settings.token is not None:
        return tokens.find(settings.token)
    if tokens.blanks:
        return [[blank] for blank in tokens.blanks]
    found = links.informative_links(record, {}, 1)
    row = (
        found[0].query[0] if found else links.informative_query(record, next(iter(record.weights)))
    )
    return [tokens.words[tokens.word_at(row)]]


def _check_sides(record: AttentionRecord, settings: AttentionSettings) -> None:
    """Cross-attention's queries and keys are different texts, and are easily mixed up."""
    sides = (
        (settings.token, record.rows, record.columns, "source", "--to"),
        (settings.to, record.columns, record.rows, "translation", "--token"),
    )
    for word, own, other, side, flag in sides:
        if word is not None and word not in own and word in other:
            raise UsageError(
                f"'{word[:60]}' is in the {side}, and cross-attention runs from the translation "
                f"(--token) to the source (--to). Give it to {flag}."
            )


def _record(given: ViewInput, settings: AttentionSettings) -> AttentionRecord:
    """The heads that were asked for, or all, under the measure and merging that were asked for."""
    kind, asked = settings.kind_in(given.config), settings.heads_in(given.config)
    if not asked:
        record = measured_weights(given, kind, settings.measure)
    elif settings.measure == "rollout":
        record = measured_weights(given, kind, "rollout").only(
            Head(h.layer, WHOLE_LAYER) for h in asked
        )
    else:
        record = measured(raw_weights(given, kind, asked), settings.measure)
    return merge_words(record) if settings.words else record


def _derived(record: AttentionRecord) -> dict[str, Any]:
    """`heads` in the JSON is always raw, so any other form of the weights goes beside it."""
    if record.measure == "raw" and not record.merged:
        return {}
    weights = {str(head): matrix for head, matrix in record.weights.items()}
    labels = {"queries": record.queries, "keys": record.keys}
    return {
        "derived": {"measure": record.measure, "words": record.merged, **labels, "heads": weights}
    }


def _findings(findings: Sequence[Finding]) -> dict[str, Any]:
    return {str(finding.head): finding.data() for finding in findings}


def _link(link: Link) -> dict[str, Any]:
    return {"head": str(link.head), "query": link.query, "key": link.key, "weight": link.weight}
