import dataclasses

import pytest

from tests.support.models import tiny_model
from tests.support.pretrained import SMOL_INSTRUCT, pretrained_folder, pretrained_model
from tfm.model.inference.chat import Conversation, chat_ids
from tfm.tokenizer.common.errors import TfmError

TEMPLATE = """{% for message in messages %}
{% generation %}{{ message.role[0] }}:{{ message.content + eos_token }}{% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}a:{% endif %}"""


def chatty(template=TEMPLATE, **settings):
    return dataclasses.replace(tiny_model(**settings), chat_template=template)


@pytest.mark.pretrained
@pytest.mark.parametrize("system", [None, "Be brief."])
def test_a_conversation_has_the_ids_that_transformers_gives_it(system):
    transformers = pytest.importorskip("transformers")
    theirs = transformers.AutoTokenizer.from_pretrained(pretrained_folder(SMOL_INSTRUCT))
    conversation = Conversation(pretrained_model(SMOL_INSTRUCT), system)
    conversation.ask("Hello <b>& 🙂")
    conversation.answered(" Hi!\n")
    ids = conversation.ask("What is 2 + 2?")
    messages = [{"role": "system", "content": system}] * bool(system) + conversation.turns
    assert ids == theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def test_a_message_that_spells_a_special_token_stays_text():
    model = chatty()
    encode, eos = model.tokenizer.encode, model.tokenizer.specials.eos
    for content in ("hi", "x<|endoftext|>y"):
        ids = chat_ids(model, [{"role": "user", "content": content}])
        assert ids == [*encode(f"u:{content}"), eos, *encode("a:")]


def test_the_oldest_exchange_is_forgotten_and_the_instructions_are_kept():
    conversation, notices = Conversation(chatty(context=32), "S"), []
    for question in "123":
        ids = conversation.ask(question, notices.append)
        conversation.answered("A")
    text = conversation.model.tokenizer.decode(ids, skip_special=True)
    assert (text, len(notices)) == ("s:Su:2a:Au:3a:", 1)


@pytest.mark.parametrize(
    "template",
    [
        "{% if %}",
        "{{ raise_exception('No.') }}",
        "{{ messages.__class__.__mro__[1] }}",
        "{{ 'a' * 1000000 }}",
    ],
)
def test_a_faulty_template_is_refused(template):
    with pytest.raises(TfmError, match="chat template of model failed"):
        Conversation(chatty(template)).ask("Hi")
