"""What a head does, in words that are worked out from the very weights that its map shows."""

from dataclasses import dataclass
from typing import Any

from tfm.model.inspection.attention.links import Link, clearest_link, is_strong
from tfm.model.inspection.attention.patterns import Role, roles
from tfm.model.inspection.attention.record import AttentionRecord
from tfm.model.inspection.heads import Head
from tfm.model.inspection.tokens import Span, Tokens

# What a head of each role looks at.
TARGETS = {
    "previous": "the token before",
    "next": "the token after",
    "self": "itself",
    "duplicate": "a copy of itself",
    "induction": "what followed last time",
    "alignment": "one source token each",
    "vertical": "one fixed token",
    "mixed": "a few tokens",
    "broad": "many tokens",
    "sink": "the sink",
}
LONGEST_QUOTE = 16  # characters of a token or word


@dataclass(frozen=True)
class Finding:
    head: Head
    role: Role
    link: Link | None  # its clearest, or an example of its role
    claim: str  # "looks at the token before"
    evidence: str  # "in 19 of 20 rows, mean 97%"
    is_clear: bool = True  # False if the head has neither a pattern nor a strong link
    cell: tuple[int, int] | None = None  # the query and key, if the claim is about one weight

    def __str__(self) -> str:
        return f"{self.claim} ({self.evidence})"

    def data(self) -> dict[str, Any]:
        return {"role": self.role.name, "text": str(self)}


def describe_heads(record: AttentionRecord, window: range | None = None) -> dict[Head, Finding]:
    """A caption for the map of each recorded head, or for a window of it."""
    return {
        head: describe(record, head, role, clearest_link(record, head, window))
        for head, role in roles(record, window).items()
    }


def describe(record: AttentionRecord, head: Head, role: Role, link: Link | None) -> Finding:
    """The head's pattern if it has one; else a strong link; else how it spreads its attention."""
    has_pattern = bool(role.rows) or role.name == "alignment"
    # A column on a full stop is a place to rest, as a sink is, and a link says more.
    rests = role.name == "vertical" and not record.keys[role.cell[1]].strip().isalnum()
    if link is not None and (rests or not has_pattern) and is_strong(record, link):
        return describe_link(record, role, link)
    return Finding(head, role, link, *_role_in_words(record, role), is_clear=has_pattern)


def describe_link(record: AttentionRecord, role: Role, link: Link) -> Finding:
    claim = f"links {_quoted(record.rows, link.query)} to {_quoted(record.columns, link.key)}"
    cell = (link.query[0], link.key[0]) if len(link.query) == len(link.key) == 1 else None
    evidence = f"with a weight of {link.weight:.0%}"
    if role.name == "vertical":  # that column is the first thing that a reader of the map sees
        evidence += f"; most rows look at {_quoted(record.columns, [role.cell[1]])}"
    return Finding(link.head, role, link, claim, evidence, cell=cell)


def _role_in_words(record: AttentionRecord, role: Role) -> tuple[str, str]:
    if role.name == "sink":
        names = dict.fromkeys(_quoted(record.columns, [sink], False) for sink in record.sinks)
        return f"rests on {' and '.join(list(names)[:3])}", f"mean {role.strength:.0%}"
    if role.name == "alignment":
        return "aligns the two texts", f"alignment score {role.strength:.2f}"
    if role.name == "broad":
        return "spreads its attention", f"{role.strength:.0%} of the largest entropy"
    if role.name == "mixed":
        return "shows no clear pattern", "none holds in most rows"
    query, key = _quoted(record.rows, [role.cell[0]]), _quoted(record.columns, [role.cell[1]])
    target = TARGETS[role.name].replace("the token", "the word" if record.merged else "the token")
    target = key if role.name == "vertical" else target
    if role.rows == 1:
        return f"looks at {target}", f"in its one chance, {query} gives {key} {role.strength:.0%}"
    repeats = role.name in ("duplicate", "induction")  # which only a repeated token can show
    rows = f"{role.hits} of {role.rows} {'repeats' if repeats else 'rows'}"
    if role.outweighed:
        rows += " (sinks aside)"
    return f"looks at {target}", f"in {rows}, mean {role.strength:.0%}"


def _quoted(tokens: Tokens, span: Span, numbered: bool = True) -> str:
    """A word or a token. A part of a word stands with the rest in brackets: '(m)ower'."""
    name = tokens.title(span) if numbered else tokens.spell(span)
    word = tokens.words[tokens.word_at(span[0])]
    if len(span) < len(word) and all(tokens.spellings[i].strip() for i in word):
        parts = ([i for i in word if i < span[0]], span, [i for i in word if i > span[-1]])
        before, own, after = ("".join(tokens.spellings[i] for i in x).strip() for x in parts)
        if len(before + own + after) <= LONGEST_QUOTE - 4:
            name = (f"({before})" if before else "") + own + (f"({after})" if after else "")
    name = (name.strip(" ") or name).replace("<|endoftext|>", "<eot>")
    return f"'{name if len(name) <= LONGEST_QUOTE else name[: LONGEST_QUOTE - 1] + '…'}'"
