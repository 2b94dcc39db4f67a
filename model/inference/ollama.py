"""What `tfm generate` does by default, so that an export can have Ollama do the same."""

from tfm.model.inference.chat import ChatTemplate
from tfm.model.inference.openings import learned_a_list, opening_ids
from tfm.model.inference.settings import (
    CHAT_MAX_TOKENS,
    CHAT_TEMPERATURE,
    DEFAULT_MAX_TOKENS,
    DEFAULT_TEMPERATURE,
)
from tfm.model.storage.gguf.ollama import Prompting
from tfm.model.storage.run import Model


def default_prompting(model: Model) -> Prompting:
    """A run on a list writes items, even if it has the template of the model that it came from."""
    if learned_a_list(model):
        opening = model.tokenizer.decode(opening_ids(model))
        return Prompting(DEFAULT_TEMPERATURE, DEFAULT_MAX_TOKENS, opening=opening)
    if model.chat_template:
        return Prompting(CHAT_TEMPERATURE, CHAT_MAX_TOKENS, ChatTemplate.of(model).prompt_text)
    return Prompting(DEFAULT_TEMPERATURE, DEFAULT_MAX_TOKENS)
