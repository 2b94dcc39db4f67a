"""Single links from one word to another: the notable ones, and the heads that make a given one."""

from dataclasses import dataclass

import numpy as np

from tfm.model.inspection.attention.measures import merge_words
from tfm.model.inspection.attention.patterns import ROLE_SHARE, Role, candidate_heads, pattern_cells
from tfm.model.inspection.attention.record import AttentionRecord
from tfm.model.inspection.heads import Head
from tfm.model.inspection.tokens import Span, Tokens

ABOVE_EVEN = 2  # times; an untrained head seldom gets that far
NEARLY_ALL = 0.8  # a weight that is strong however few keys there are


@dataclass(frozen=True)
class Link:
    head: Head
    query: Span
    key: Span
    weight: float  # the mean over the query's tokens, summed over the key's


def attention_of(matrix: np.ndarray, span: Span, *, reverse: bool = False) -> np.ndarray:
    """What a word gives to each key or, in `reverse`, what each query gives to it."""
    return matrix[:, span].sum(axis=1) if reverse else matrix[span].mean(axis=0)


def rank_heads(record: AttentionRecord, query: Span, key: Span) -> list[Link]:
    """Every recorded head's weight from one word to another, the strongest first."""
    links = [
        Link(head, query, key, float(attention_of(matrix, query)[key].sum()))
        for head, matrix in record.weights.items()
    ]
    return sorted(links, key=lambda link: -link.weight)


def informative_links(record: AttentionRecord, roles: dict[Head, Role], count: int) -> list[Link]:
    """The strongest link of each of a few heads, no two alike.

    First come heads that join different words at a distance, then the clearest head of each role.
    """
    words = merge_words(record)
    cells = _informative_cells(words)
    choices = words.allowed.sum(axis=1)

    def surprise(link: Link) -> float:
        # A weight of 0.5 means more among 20 words than among 2. Short words count for less.
        importance = min(len(words.keys[link.key[0]].strip()), 5) * min(_gap(words, link), 4)
        return importance * link.weight * float(np.log(1e-9 + link.weight * choices[link.query[0]]))

    distant = [link for head in candidate_heads(words) if (link := _strongest(words, head, cells))]
    distant = sorted((x for x in distant if surprise(x) > 0), key=surprise, reverse=True)
    chosen = _varied(distant, count)
    typical = _typical_links(record, roles)
    return _varied(
        [
            Link(x.head, record.rows.words[x.query[0]], record.columns.words[x.key[0]], x.weight)
            for x in chosen[: max(count - len(typical), (count + 1) // 2)]
        ]
        + typical,
        count,
    )


def heads_for_word(
    record: AttentionRecord, spans: list[Span], *, reverse: bool = False
) -> list[Head]:
    """The heads, led by those that tie this word most strongly to one other word."""
    others = record.rows if reverse else record.columns
    starts = [word[0] for word in others.words]
    sizes = np.array([len(word) if reverse else 1 for word in others.words])
    is_word = _are_words(others, [] if reverse else record.sinks)

    def strength(head: Head) -> float:
        total = 0.0
        for span in spans:
            weights = attention_of(record.weights[head], span, reverse=reverse)
            by_word = np.where(is_word, np.add.reduceat(weights, starts) / sizes, 0)
            total += float((by_word * interest[span[0]]).max())
        return total

    interest = {span[0]: _interest(record, others, span) for span in spans}
    return sorted(candidate_heads(record), key=strength, reverse=True)


def clearest_link(record: AttentionRecord, head: Head, window: range | None = None) -> Link | None:
    """The cell of a head's map that says most: one between two words, and of no common pattern."""
    return _strongest(record, head, _informative_cells(record, window))


def is_strong(record: AttentionRecord, link: Link) -> bool:
    """Whether a link takes a good share of its row, and far more than even attention would."""
    even = len(link.key) / record.allowed[link.query[0]].sum()
    return link.weight >= max(ROLE_SHARE, min(ABOVE_EVEN * even, NEARLY_ALL))


def is_example(record: AttentionRecord, link: Link, role: Role) -> bool:
    """Whether a link is a case of its head's role."""
    if record.kind == "cross" or role.name == "vertical":
        return role.name == "alignment" or (role.name == "vertical" and role.cell[1] in link.key)
    cells = pattern_cells(record).get(role.name)
    return cells is not None and bool(cells[np.ix_(link.query, link.key)].any())


def informative_query(record: AttentionRecord, head: Head, window: range | None = None) -> int:
    """The row to show first: the rarer word with the clearest link, or else the last word.

    A vocabulary lists common tokens first, so the lower half of a text's ids are words like "the".
    """
    rows = window or range(len(record.rows))
    is_word, ids = _in_words(record.rows, []), np.array(record.rows.ids)
    common = np.median([ids[row] for row in rows if is_word[row]] or [0])
    cells = _informative_cells(record, window)
    rarer = cells & (ids > common)[:, None]
    if link := _strongest(record, head, rarer) or _strongest(record, head, cells):
        return link.query[0]
    return max(rows, key=lambda row: (is_word[row], row not in record.rows.markers, row))


def _gap(record: AttentionRecord, link: Link) -> int:
    return 1 if record.kind == "cross" else abs(link.query[0] - link.key[0])


def _interest(record: AttentionRecord, others: Tokens, span: Span) -> np.ndarray:
    """Every model has heads that look at a neighbour or a copy, so those links count for less."""
    if record.kind == "cross":
        return np.ones(len(others.words))
    own = others.word_at(span[0])
    ids = np.array(others.merged().ids)
    dull = (np.abs(np.arange(len(ids)) - own) <= 1) | (ids == ids[own])
    return np.where(dull, 0.1, 1.0)


def _are_words(tokens: Tokens, sinks: list[int]) -> np.ndarray:
    """For each word: False for punctuation, special tokens and sinks."""
    excluded = {*sinks, *tokens.markers}
    return np.array(
        [
            word[0] not in excluded and any(c.isalnum() for i in word for c in tokens.labels[i])
            for word in tokens.words
        ]
    )


def _in_words(tokens: Tokens, sinks: list[int]) -> np.ndarray:
    """`_are_words`, for each token."""
    return np.repeat(_are_words(tokens, sinks), [len(word) for word in tokens.words])


def _informative_cells(record: AttentionRecord, window: range | None = None) -> np.ndarray:
    """The cells between two words that belong to no common pattern."""
    cells = record.allowed & _in_words(record.columns, record.sinks)
    cells = cells & _in_words(record.rows, [])[:, None]
    shown = np.isin(np.arange(len(record.rows)), window or range(len(record.rows)))
    cells &= shown[:, None]
    if window is None:  # a chat template's own words say little about the user's message
        cells[: record.rows.preamble] = False
    if record.kind != "cross":
        cells &= shown & ~np.eye(len(shown), dtype=bool)  # "self" leaves out a decoder's first row
        patterns = pattern_cells(record)
        for name in ("previous", "next", "self", "duplicate"):
            cells &= ~patterns[name]
    return cells


def _strongest(record: AttentionRecord, head: Head, cells: np.ndarray) -> Link | None:
    if not cells.any():
        return None
    matrix = record.weights[head]
    even = 1 / record.allowed.sum(axis=1, keepdims=True, dtype=np.float32)
    query, key = np.unravel_index(np.where(cells, matrix - even, -2).argmax(), matrix.shape)
    return Link(head, [int(query)], [int(key)], float(matrix[query, key]))


def _typical_links(record: AttentionRecord, roles: dict[Head, Role]) -> list[Link]:
    """For each common pattern, one link of the head that shows it most clearly."""
    if record.kind == "cross":
        return []
    links = []
    after_preamble = np.arange(len(record.rows))[:, None] >= record.rows.preamble
    cells = {name: pattern & after_preamble for name, pattern in pattern_cells(record).items()}
    whole_rows = np.isin(
        np.arange(len(record.rows)),
        [w[0] for w, ok in zip(record.rows.words, _are_words(record.rows, []), strict=True) if ok],
    )
    for name in ("induction", "previous", "duplicate", "next"):
        heads = [
            head
            for head, role in roles.items()  # a lone case between two spaces or commas says little
            if role.name == name
            and (role.rows > 1 or record.queries[role.cell[0]].strip().isalnum())
        ]
        if heads:
            head = max(heads, key=lambda head: roles[head].strength)
            between_words = cells[name] & whole_rows[:, None] & whole_rows
            link = _strongest(record, head, between_words) or _strongest(record, head, cells[name])
            links += [link] if link else []
    return links


def _varied(links: list[Link], count: int) -> list[Link]:
    chosen: list[Link] = []
    for link in links:
        if not any(
            link.head == x.head or (link.query, link.key) == (x.query, x.key) for x in chosen
        ):
            chosen.append(link)
    return chosen[:count]
