"""What the demos learn from. None of it needs a download."""

import datetime
import itertools
import random
import string

_MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
CHARACTERS = string.ascii_letters + string.digits + string.punctuation
_ADJECTIVES = ("red", "old", "tiny", "brave", "sleepy", "clever", "hungry", "quiet")
_NOUNS = ("cat", "dog", "fox", "owl", "king", "cook", "child", "sailor")
_VERBS = ("sees", "follows", "feeds", "paints", "calls", "finds", "helps", "hides")
_PLACES = ("garden", "kitchen", "forest", "harbour", "market", "castle", "library", "meadow")
EXAMPLE_DATE = datetime.date(1999, 3, 3)


def python_documentation() -> str:
    """The English text behind Python's `help()`, with its lines joined into paragraphs."""
    from pydoc_data.topics import topics

    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
    prose = (" ".join(part.split()) for part in paragraphs if _is_prose(part))
    # Topics quote each other, and a repeated paragraph would leak into the validation text.
    return "\n\n".join(dict.fromkeys(prose)) + "\n"


def _is_prose(paragraph: str) -> bool:
    letters = sum(map(str.isalpha, paragraph))
    return letters > 0.55 * len(paragraph) and ">>>" not in paragraph and "::=" not in paragraph


def date_pairs(train: int, test: int) -> tuple[str, str]:
    """Two tables of written dates and their ISO forms. No day is in both."""
    draw = random.Random(0)
    days = range(datetime.date(1900, 1, 1).toordinal(), datetime.date(2100, 1, 1).toordinal())
    dates = (datetime.date.fromordinal(day) for day in draw.sample(days, train + test + 1))
    rows = [f"{_written(date, draw)}\t{date}\n" for date in dates if date != EXAMPLE_DATE]
    header = "source\ttarget\n"
    return header + "".join(rows[:train]), header + "".join(rows[train : train + test])


def _written(date: datetime.date, draw: random.Random) -> str:
    day, month, year = date.day, _MONTHS[date.month - 1], date.year
    ending = "th" if 10 < day < 14 else {1: "st", 2: "nd", 3: "rd"}.get(day % 10, "th")
    return draw.choice(
        [
            f"{day} {month} {year}",
            f"{month} {day}, {year}",
            f"{day} {month[:3]} {year}",
            f"{_DAYS[date.weekday()]}, {day} {month} {year}",
            f"the {day}{ending} of {month} {year}",
            f"{day:02}.{date.month:02}.{year}",
        ]
    )


def sentence(draw: random.Random) -> str:
    """Such as "The old fox feeds the brave cook in the garden." Six words are drawn at random."""
    subject, object = (f"{draw.choice(_ADJECTIVES)} {draw.choice(_NOUNS)}" for _ in range(2))
    return f"The {subject} {draw.choice(_VERBS)} the {object} in the {draw.choice(_PLACES)}."


def repeating_lines(count: int, length: int, seed: int | str) -> str:
    """Lines of random characters that repeat: `k7#qzk7#qzk7#qz…`.

    The period differs from line to line. If it did not, a model would copy from a fixed distance
    back, which needs no induction head.
    """
    draw = random.Random(seed)
    patterns = (draw.sample(CHARACTERS, draw.randint(4, length // 2)) for _ in range(count))
    return "".join("".join(pattern * length)[:length] + "\n" for pattern in patterns)


def modular_sums(modulus: int, train_share: float, seed: int) -> tuple[str, str]:
    """Every sum, as lines like `40+20=7`: a random share to train on, and the rest.

    a+b and b+a stay on one side. Otherwise a model that had only memorised would get many
    held-out sums right by swapping the two numbers.
    """
    pairs = list(itertools.combinations_with_replacement(range(modulus), 2))
    random.Random(seed).shuffle(pairs)

    def lines(chosen: list[tuple[int, int]]) -> str:
        both_ways = sorted({*chosen, *((b, a) for a, b in chosen)})
        return "".join(f"{a}+{b}={(a + b) % modulus}\n" for a, b in both_ways)

    cut = round(train_share * len(pairs))
    return lines(pairs[:cut]), lines(pairs[cut:])
