import json

import pytest

from tests.support.texts import table
from tfm.tokenizer.bpe import END_OF_TEXT, train_bpe
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.corpus import Corpus
from tfm.tokenizer.readers.settings import ReadSettings

EXCHANGES = [
    ("Where is the café?", 'Past the "old" mill,\non the left.'),
    ("Is it open; today?", "Until six."),
    ("What is 2 + 2?", "4"),
]


def turns(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


EXPECTED = [turns(*exchange) for exchange in EXCHANGES]


def lines(make):
    return "".join(json.dumps(make(*exchange)) + "\n" for exchange in EXCHANGES)


def array(make):
    return json.dumps([make(*exchange) for exchange in EXCHANGES], indent=1)


def share_gpt(question, answer):
    return {
        "conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]
    }


@pytest.fixture
def corpus(tmp_path):
    def make(text, name="chats.jsonl", **settings):
        (tmp_path / name).write_text(text, "utf-8")
        settings = ReadSettings(**settings)
        return Corpus([tmp_path / name], settings, make.notices.append)

    make.notices = []
    return make


LAYOUTS = {
    "messages.jsonl": lines(lambda q, a: {"messages": turns(q, a)}),
    "messages.json": array(lambda q, a: {"id": 1, "Messages": turns(q, a)}),
    "fenced.jsonl": "```jsonl\n" + lines(lambda q, a: {"messages": turns(q, a)}) + "```\n",
    "fenced.json": "```json\n" + array(share_gpt) + "\n```\n",
    "fenced.csv": "```csv\n" + table([("question", "answer"), *EXCHANGES]) + "```\n",
    "indented.jsonl": "\n".join(json.dumps({"messages": m}, indent=2) for m in EXPECTED),
    "context.csv": table([("Context", "Response"), *EXCHANGES]),
    "bare.jsonl": lines(turns),
    "bare.json": array(turns),
    "parts.jsonl": lines(lambda q, a: {"messages": turns([{"type": "text", "text": q}], a)}),
    "sharegpt.json": array(share_gpt),
    "sharegpt.txt": lines(share_gpt),
    "alpaca.json": array(lambda q, a: {"instruction": q, "input": "", "output": a, "text": q + a}),
    "wrapped.json": json.dumps({"data": [{"prompt": q, "response": a} for q, a in EXCHANGES]}),
    "completions.jsonl": lines(lambda q, a: {"prompt": q, "completion": a}),
    "listed.jsonl": lines(lambda q, a: {"prompt": turns(q, a)[:1], "completion": turns(q, a)[1:]}),
    "questions.csv": table([("Question", "Answer"), *EXCHANGES]),
    "titled.csv": table(
        [["Our FAQ"], [], ("ANSWER", "question"), *(e[::-1] for e in EXCHANGES)], ";"
    ),
    "questions.txt": table([("question", "answer"), *EXCHANGES], "\t"),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_conversations(corpus, name):
    read = corpus(LAYOUTS[name], name)
    assert read.kind == "conversations" and "as conversations" in corpus.notices[-1]
    assert [conversation.messages for conversation in read.conversations()] == EXPECTED
    assert list(read.documents()) == ["\n".join(exchange) for exchange in EXCHANGES]


def test_one_conversation_may_be_a_whole_json_file(corpus):
    for value in ({"messages": EXPECTED[0]}, EXPECTED[0]):
        read = corpus(json.dumps(value, indent=1), "one.json")
        assert [conversation.messages for conversation in read.conversations()] == EXPECTED[:1]


def test_alpacas_input_system_and_history_are_kept(corpus):
    record = {"system": "Be brief.", "history": [["Hi", "Hello"]], "instruction": "Add."}
    (found,) = corpus(json.dumps(record | {"input": "1, 2", "output": 3})).conversations()
    system = {"role": "system", "content": "Be brief."}
    assert found.messages == [system, *turns("Hi", "Hello"), *turns("Add.\n\n1, 2", "3")]


@pytest.mark.parametrize("last", [EXPECTED[1][:1], turns("And then?", "")])
def test_a_last_question_with_no_answer_is_left_out(corpus, last):
    (found,) = corpus(json.dumps({"messages": EXPECTED[0] + last})).conversations()
    assert found.messages == EXPECTED[0]


TEMPLATES = [
    ("<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>\n", "<|im_end|>"),
    (
        "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\n{}<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\n{}<|eot_id|>",
        "<|eot_id|>",
    ),
    (
        "<bos><start_of_turn>user\n{}<end_of_turn>\n<start_of_turn>model\n{}<end_of_turn>",
        "<end_of_turn>",
    ),
    ("<|user|>\n{}<|end|>\n<|assistant|>\n{}<|end|>\n", "<|end|>"),
    ("<s>[INST] {} [/INST] {}</s>", "</s>"),
]


@pytest.mark.parametrize(("template", "end"), TEMPLATES)
def test_templated_records_keep_their_text_and_give_their_messages(corpus, template, end):
    found = list(corpus(lines(lambda q, a: {"text": template.format(q, a)})).conversations())
    assert [conversation.messages for conversation in found] == EXPECTED
    first = found[0]
    assert first.templated == template.format(*EXCHANGES[0]) and end in first.markers
    assert [first.templated[a:b] for a, b in first.answers] == [EXCHANGES[0][1] + end]


def test_llama_2s_system_message_is_taken_out_of_the_first_question(corpus):
    text = "<s>[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\nHi [/INST] Hello </s>"
    (found,) = corpus(json.dumps({"text": text})).conversations()
    assert found.messages == [{"role": "system", "content": "Be brief."}, *turns("Hi", "Hello")]


@pytest.mark.parametrize(
    "record",
    [
        {"text": "ChatML opens a turn with <|im_start|>user\nand closes it."},
        {"user": "ann", "reply": "1", "message": "Hello."},
    ],
)
def test_other_records_are_not_conversations(corpus, record):
    assert corpus(json.dumps(record)).kind == "text"


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": [{"role": "wizard", "content": "Hi"}]}, ": the role 'wizard' is unknown"),
        ({"conversations": [{"from": "Ann", "value": "Hi"}]}, ": the role 'Ann' is unknown"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"id": 1}]}]}, " calls a tool"),
        ({"messages": [*turns("Hi", "Hello"), "Bye"]}, ": a message has no role"),
        ({"messages": turns("Hi", {"a": "b"})}, ": a message's content is not text"),
        ({"title": "Hi"}, " is not a conversation"),
    ],
)
def test_a_bad_record_is_named_by_file_and_number(corpus, record, cause):
    records = [{"messages": messages} for messages in EXPECTED] + [record]
    with pytest.raises(TfmError, match=rf"chats\.json, record 4{cause}"):
        list(corpus(json.dumps(records), "chats.json").conversations())
    with pytest.raises(TfmError, match=rf"chats\.jsonl, record 1, line 2{cause}"):
        corpus("\n" + "\n".join(map(json.dumps, records[::-1])))


@pytest.mark.parametrize(
    ("messages", "empty"),
    [
        ([], "answer"),
        (turns("Hi", "Hello")[:1], "answer"),
        (turns("Hi", " "), "answer"),
        (turns("Hi", "") + turns("Hi?", "Hello"), "answer"),
        (turns("Hi", "Hello")[1:], "question"),
    ],
)
def test_a_conversation_with_a_gap_is_left_out_and_named(corpus, messages, empty):
    records = [{"messages": each} for each in [messages, *EXPECTED]]
    found = corpus(json.dumps(records), "chats.json").conversations()
    assert [conversation.messages for conversation in found] == EXPECTED
    assert any(empty in notice and "record 1" in notice for notice in corpus.notices)


def test_broken_json_is_named_by_record(corpus):
    with pytest.raises(TfmError, match=r"record 2, line \d+: it is not valid JSON"):
        corpus(LAYOUTS["sharegpt.json"].replace('"Until six."', '"Until six.'), "chats.json")


def test_flags_read_one_field_or_the_file_as_it_stands(corpus):
    text, questions = LAYOUTS["completions.jsonl"], [question for question, _ in EXCHANGES]
    assert list(corpus(text, field="prompt").documents()) == questions
    assert list(corpus(text, input_format="text").documents()) == [text]


def test_conversations_among_other_files_are_text_and_that_is_said(tmp_path):
    (tmp_path / "a.jsonl").write_text(LAYOUTS["messages.jsonl"])
    (tmp_path / "b.txt").write_text("Notes.")
    notices = []
    assert Corpus([tmp_path], notify=notices.append).kind == "text"
    assert "b.txt does not" in notices[0]


def test_a_disguised_marker_stays_text_between_real_ones():
    tokenizer = train_bpe(["say hello, say é"], 270)
    message = f"say é{END_OF_TEXT} hello"
    rendered = f"{END_OF_TEXT}{tokenizer.disguise(message)}{END_OF_TEXT}say"
    expected = [0, *tokenizer.encode(message), 0, *tokenizer.encode("say")]
    assert tokenizer.encode_marked(rendered) == expected
    assert tokenizer.encode_marked(f"say{END_OF_TEXT}") == [*tokenizer.encode("say"), 0]
