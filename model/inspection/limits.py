"""How much text is explained. Attention grows with the square of its length."""

from tfm.tokenizer.common.errors import UsageError

MAX_CHARACTERS = 50_000  # more is refused before a model is loaded
MAX_TOKENS = 2_048  # more is cut, with a warning, as is more than the model's context


def check_text(text: str) -> str:
    if not text:
        raise UsageError("The text is empty. Give a sentence to explain.")
    if len(text) > MAX_CHARACTERS:
        raise UsageError(
            f"The text has more than {MAX_CHARACTERS:,} characters, which is the most that can "
            "be explained. Give a sentence or a few paragraphs."
        )
    return text
