import dataclasses
import itertools

import pytest

from tests.support.models import tiny_model, tiny_tokenizer
from tests.support.pretrained import SMOL_INSTRUCT, pretrained_folder, pretrained_model
from tfm.model.inference.chat import (
    ChatTemplate,
    Conversation,
    simple_template,
    with_default_system,
)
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
        ids = ChatTemplate.of(model).prompt([{"role": "user", "content": content}])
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


def talk(*contents, system=None):
    roles = itertools.cycle(["user", "assistant"])
    opening = [{"role": "system", "content": system}] * bool(system)
    return opening + [{"role": next(roles), "content": content} for content in contents]


def laid_out(template, messages):
    return template.tokenizer.decode(template.encode(messages).ids)


def scored(template, messages):
    """The text of each stretch that the loss counts."""
    runs = itertools.groupby(zip(*template.encode(messages), strict=True), lambda pair: pair[1])
    return [template.tokenizer.decode(id for id, _ in run) for counts, run in runs if counts]


@pytest.mark.pretrained
@pytest.mark.parametrize("system", [None, "Be brief."])
def test_the_loss_mask_is_that_of_transformers_with_the_answers_marked(system):
    transformers = pytest.importorskip("transformers")
    theirs = transformers.AutoTokenizer.from_pretrained(pretrained_folder(SMOL_INSTRUCT))
    messages = talk(
        "Hi 🙂", "Hello!", "{{ 2 + 2 }}?", "It is\n4 {% x %}", "Hi", "Hi", system=system
    )
    marked = (
        "{% if messages[0].role != 'system' %}<|im_start|>system\nYou are a helpful AI assistant "
        "named SmolLM, trained by Hugging Face<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
    )
    right = theirs.apply_chat_template(
        messages, chat_template=marked, return_assistant_tokens_mask=True
    )
    ids, mask = ChatTemplate.of(pretrained_model(SMOL_INSTRUCT)).encode(messages)
    assert ids == right["input_ids"] == theirs.apply_chat_template(messages)["input_ids"]
    assert mask == right["assistant_masks"] and any(mask)


def test_the_simple_template_scores_each_answer_and_its_end():
    tokenizer = tiny_tokenizer()
    template = ChatTemplate(simple_template(tokenizer), tokenizer)
    messages = talk("Hi", "a<|endoftext|>b", "Hi", "Hi", system="S")
    assert laid_out(template, messages[:3]) == (
        "System:\nS\nUser:\nHi\nAssistant:\na<|endoftext|>b<|endoftext|>\n"
    )
    assert scored(template, messages) == ["a<|endoftext|>b<|endoftext|>", "Hi<|endoftext|>"]
    ids, mask = template.encode(messages)
    assert ids.count(tokenizer.specials.eos) == 2
    assert ids[: mask.index(True)] == template.prompt(messages[:2])
    learned = itertools.compress(*template.encode(messages, unscored={2}))
    assert tokenizer.decode(learned) == "Hi<|endoftext|>"


@pytest.mark.parametrize(
    ("source", "right"),
    [
        (  # it moves the system message to the last question, and trims
            "{% for m in messages[1:] %}{% if m.role == 'user' %}[{{ messages[0].content "
            "if loop.revindex < 3 }}{{ m.content }}]{% else %}{{ m.content | trim + eos_token }}"
            "{% endif %}{% endfor %}",
            ["1<|endoftext|>", "2<|endoftext|>"],
        ),
        (  # it has no end token
            "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}"
            "{{ 'a:' if add_generation_prompt }}",
            ["1 ;", "2;"],
        ),
    ],
)
def test_answers_are_found_in_unusual_templates(source, right):
    messages = talk("x", "1 ", "y", "2", system="S")
    assert scored(ChatTemplate(source, tiny_tokenizer()), messages) == right


def test_a_default_system_message_stays_text_and_works_in_transformers():
    templates = pytest.importorskip("transformers.utils.chat_template_utils")
    tokenizer, system = tiny_tokenizer(), 'Say "é" \\ {{ 1 }} %}\n<|endoftext|> 🙂'
    source = with_default_system(with_default_system(simple_template(tokenizer), "old"), system)
    template = ChatTemplate(source, tokenizer)
    assert laid_out(template, talk("Hi")) == f"System:\n{system}\nUser:\nHi\n"
    assert laid_out(template, talk("Hi", system="S")) == "System:\nS\nUser:\nHi\n"
    assert tokenizer.specials.eos not in template.prompt(talk("Hi"))
    theirs, _ = templates.render_jinja_template([talk("Hi")], chat_template=source)
    assert theirs == [laid_out(template, talk("Hi"))]


RICH = (
    "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role[0] }}:"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}{{ eos_token }}"
    "{% endfor %}{{ 'a:' if add_generation_prompt }}"
)
TOOLS = [{"name": "add"}]
CALLING = [
    {"role": "user", "content": "1 + 2?"},
    {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add"}}]},
    {"role": "tool", "content": "3", "tool_call_id": "7"},
    {"role": "assistant", "content": "3.", "reasoning_content": "Easy."},
]


@pytest.mark.parametrize("name", ["reasoning_content", "thinking", "reasoning"])
def test_reasoning_is_learned_under_any_of_its_names_and_stays_text(name):
    template, messages = ChatTemplate(RICH, tiny_tokenizer()), talk("Hi", "Yes.")
    messages[1][name] = "a<|endoftext|>"
    assert scored(template, messages) == ["<think>a<|endoftext|></think>Yes.<|endoftext|>"]
    assert template.encode(messages).ids.count(tiny_tokenizer().specials.eos) == 2
    assert not template.ignored_fields(messages)


def test_tools_and_their_calls_are_laid_out_as_in_transformers():
    templates = pytest.importorskip("transformers.utils.chat_template_utils")
    template = ChatTemplate(RICH, tiny_tokenizer())
    messages = [message | {"content": message["content"] or ""} for message in CALLING]
    (theirs,), _ = templates.render_jinja_template(
        [messages], TOOLS, chat_template=RICH, eos_token="<|endoftext|>"
    )
    assert template.tokenizer.decode(template.encode(CALLING, TOOLS).ids) == theirs
    assert scored(template, CALLING)[0] == '{"name": "add"}<|endoftext|>'


def test_the_fields_that_a_template_leaves_out_are_known():
    rich, plain = (ChatTemplate(source, tiny_tokenizer()) for source in (RICH, TEMPLATE))
    assert rich.ignored_fields(CALLING, TOOLS) == {"tool_call_id"}
    everything = {"tools", "tool_calls", "tool_call_id", "reasoning_content"}
    assert plain.ignored_fields(CALLING, TOOLS) == everything
