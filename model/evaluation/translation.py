"""How close a model's translations are to the right ones: BLEU, chrF and exact matches."""

import itertools
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from tfm.model.evaluation.scores import Figure, Scores
from tfm.model.storage.record import Metric
from tfm.tokenizer.pairs import Pair

BLEU = Metric("bleu", "BLEU", higher_is_better=True)
CHRF = Metric("chrf", "chrF", higher_is_better=True)
EXACT = Metric("exact", "exact", higher_is_better=True, is_share=True)
_LONGEST_NGRAM = 4  # BLEU counts runs of up to this many words, and is 0 if none of them matches


def with_references(pairs: Iterable[Pair]) -> list[tuple[str, list[str]]]:
    """Each source with all of its targets. A pair that is repeated counts as often as it occurs.

    >>> with_references([("Hi", "Hallo"), ("No", "Nein"), ("Hi", "Moin"), ("No", "Nein")])
    [('Hi', ['Hallo', 'Moin']), ('No', ['Nein']), ('No', ['Nein'])]
    """
    targets: dict[str, Counter[str]] = defaultdict(Counter)
    for source, target in pairs:
        targets[source][target] += 1
    return [
        (source, list(counts))
        for source, counts in targets.items()
        for _ in range(max(counts.values()))
    ]


def score_translations(
    outputs: Sequence[str], references: Sequence[list[str]], bleu_tokenizer: str | None = None
) -> Scores:
    """sacreBLEU's default settings, cased and on raw text. Each output has a list of references."""
    import sacrebleu

    all_references = list(itertools.chain.from_iterable(references))
    tokenize = bleu_tokenizer or bleu_tokenizer_for(all_references)
    bleu = sacrebleu.BLEU(force=True, tokenize=tokenize)  # `force` only silences a hint
    chrf = sacrebleu.CHRF()
    columns = list(itertools.zip_longest(*references))  # sacreBLEU skips None
    bleu_score, chrf_score = (m.corpus_score(outputs, columns).score for m in (bleu, chrf))
    signatures = {"signature": str(bleu.get_signature())}
    signatures["chrf_signature"] = str(chrf.get_signature())
    exact = sum(output in own for output, own in zip(outputs, references, strict=True))
    figures = [
        Figure(BLEU, bleu_score, signatures["signature"], digits=2),
        Figure(CHRF, chrf_score, signatures["chrf_signature"], digits=2),
        Figure(EXACT, exact / len(outputs), "of the outputs equal a reference"),
    ]
    short = sum(len(bleu.tokenizer(text).split()) < _LONGEST_NGRAM for text in all_references)
    if 2 * short > len(all_references):
        why = f"needs targets of {_LONGEST_NGRAM} words or more, and most of these are shorter"
        figures = [*figures[1:], Figure(BLEU, None, why)]
    size = f"{len(outputs):,} sources" if len(outputs) > 1 else "1 source"
    return Scores("translation", figures, size, signatures | {"sentences": len(outputs)})


def bleu_tokenizer_for(references: Iterable[str]) -> str:
    """BLEU counts runs of words, and would take a sentence without spaces for a single word.

    >>> [bleu_tokenizer_for([text]) for text in ("A dog.", "我用 Python。", "犬がいる。", "สุนัข")]
    ['13a', 'zh', 'char', 'char']
    """
    scripts: Counter[str] = Counter()
    for char, count in Counter("".join(references)).items():
        if char.isalpha():
            scripts[unicodedata.name(char, "?").split()[0]] += count
    # The first word of a letter's Unicode name is its script.
    others = ("HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN", "YI")
    han, other = scripts["CJK"], sum(scripts[script] for script in others)
    # A word has about four times the letters in a spaced script, so a fifth is half of the words.
    if 5 * (han + other) <= scripts.total():
        return "13a"
    return "zh" if han > 10 * other else "char"  # Japanese has more kana than one in ten
