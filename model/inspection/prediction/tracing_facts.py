"""The facts that causal tracing can trace: the subject is in the text, and the model knows them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from tfm.model.inspection.forward import PromptBatch, is_causal, takes_the_mean
from tfm.model.inspection.prediction.case import Case
from tfm.model.inspection.tokens import Span
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.common.notices import Notify

# An answer that is not the likeliest still counts as known from this probability: after "Paris is
# the capital of", the word "the" may come first. Far below it, a map shows little but the noise.
KNOWN_FROM = 0.05
QUOTED = 60  # characters of a text, in a message

LAST_OF_SUBJECT = "last subject token"
# Facts differ in length, so they are averaged over these groups of positions, as in the paper.
GROUPS = (
    "first subject token",
    "middle subject tokens",
    LAST_OF_SUBJECT,
    "next token",
    "other tokens",
    "prediction",
)


@dataclass(frozen=True, eq=False)
class Fact:
    case: Case
    subject: Span  # its positions in the text

    @property
    def traced(self) -> range:
        """The positions that the noise can reach. In a decoder, none before the subject."""
        first = self.subject[0] if is_causal(self.case.model.config) else 0
        return range(first, len(self.case.prompt.text))

    def groups(self) -> list[Span]:
        """The positions in each of GROUPS. Only some models predict at one of the text's."""
        prompt, (*before, last) = self.case.prompt, self.subject
        has_place = prompt.target is None and not takes_the_mean(self.case.model.config)
        prediction = [prompt.place] if has_place else []
        rest = [i for i in self.traced if i not in self.subject + prediction]
        following, others = [i for i in rest if i == last + 1], [i for i in rest if i != last + 1]
        return [before[:1], before[1:], [last], following, others, prediction]


def known_facts(
    cases: Sequence[Case], subject: str | None, notify: Notify
) -> tuple[list[Fact], list[Case]]:
    """The facts to trace, and the cases whose answer the model does not know."""
    facts = [Fact(case, find_subject(case, case.subject or subject, notify)) for case in cases]
    unknown = [case for case in cases if not _is_known(case)]
    if len(unknown) == len(cases):
        case, best = cases[0], cases[0].next[0]
        what = "this fact" if len(cases) == 1 else f"any of the {len(cases)} facts, as in the first"
        raise UsageError(
            f'{case.model.name} does not know {what}: it gives "{case.answer.name.strip()}" '
            f'{_percent(case.answer.probability)}, and prefers "{best.name.strip()}" with '
            f"{_percent(best.probability)}. There is nothing to trace. Try other words, a "
            "better-known fact or a larger model."
        )
    if unknown:
        notify(
            f"Left out {len(unknown)} of {len(cases)} facts, which the model does not know. "
            f'The first is "{_text(unknown[0])}".'
        )
    return [fact for fact in facts if fact.case not in unknown], unknown


def find_subject(case: Case, subject: str | None, notify: Notify) -> Span:
    """The tokens that spell the subject, whatever its capitals and spaces."""
    if subject is None or not subject.strip():
        raise UsageError(
            f'Tracing needs the subject of "{_text(case)}": the words that the fact is about. '
            "Give them with --subject or, with --input, in a 'subject' column."
        )
    text, tokenizer = case.prompt.text, case.model.tokenizer
    # A tokenizer may change a text, as when it drops accents, so the subject goes through it too.
    wanted = {_squeezed(subject), _squeezed(tokenizer.decode(tokenizer.encode(subject)))} - {""}
    tokens = [[position] for position in range(len(text))]
    for units in (text.words, tokens):  # a part of a word counts only if no whole words match
        spellings = [_squeezed("".join(text.spellings[i] for i in unit)) for unit in units]
        spans = [[i for unit in units[a:b] for i in unit] for a, b in _matches(spellings, wanted)]
        if spans := [span for span in spans if span[0] >= text.preamble]:
            if len(spans) > 1:
                notify(f'"{subject}" is in the text {len(spans)} times. The first gets the noise.')
            return spans[0]
    raise UsageError(
        f'The subject "{subject[:QUOTED]}" is not in the text "{_text(case)}". Copy its words '
        "from the text."
    )


def _matches(spellings: list[str], wanted: set[str]) -> list[tuple[int, int]]:
    """The start and the end of each run of spellings that joins into a wanted text.

    >>> _matches(["le", "bron", "james", "plays"], {"bronjames"})
    [(1, 3)]
    """
    found, longest = [], max(map(len, wanted))
    for start in [i for i, spelling in enumerate(spellings) if spelling]:
        for end, joined in enumerate(itertools.accumulate(spellings[start:]), start + 1):
            if joined in wanted:
                found.append((start, end))
            if joined in wanted or len(joined) >= longest:
                break
    return found


def _is_known(case: Case) -> bool:
    """Whether the answer is likely enough, or is what greedy decoding would write."""
    if case.answer.probability >= KNOWN_FROM:
        return True
    first, *later = case.terms[: len(case.answer.ids)]
    return first.token == case.next[0].id and all(
        term.token == PromptBatch.of(case.model, [term.prompt]).logits().argmax() for term in later
    )


def _squeezed(text: str) -> str:
    return "".join(text.casefold().split())


def _text(case: Case) -> str:
    text = case.prompt.text
    shown = (i for i in range(text.preamble, len(text)) if i not in text.markers)
    words = " ".join("".join(text.spellings[i] for i in shown).split())
    return words if len(words) <= QUOTED else words[:QUOTED] + "…"


def _percent(probability: float) -> str:
    return f"{probability:.1%}" if probability >= 0.001 else "less than 0.1%"
