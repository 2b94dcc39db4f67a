"""`tfm explain-prediction` through the command line, on tiny models of every layout."""

import asyncio
import csv
import json
import shlex
import struct

import pytest

from tests.support.browser import chromium
from tests.support.explaining import prose, widest
from tests.support.models import tiny_model, tiny_run
from tests.support.prompt_pairs import write_pairs
from tfm.cli.explorer.app import Explorer
from tfm.cli.explorer.cursor import PredictionCursor
from tfm.cli.views.ramps import DARK
from tfm.cli.views.table import PREDICTION_VIEWS
from tfm.model import api
from tfm.model.inspection.prediction import tracing_facts
from tfm.model.storage.run import save_model

TEXT, COMPARE = "The dog bites the man and the", "The dog bites the dog and the"
VIEWS = [name for name, view in PREDICTION_VIEWS.items() if view.reads_prompts]
LAYOUTS = {
    "decoder": {},
    "encoder": {"architecture": "encoder"},
    "translator": {"architecture": "encoder-decoder"},
    "post-norm": {"architecture": "encoder-decoder", "norm_position": "post", "norm": "layer"},
    "classifier": {
        "architecture": "encoder",
        "output_head": "classifier",
        "labels": ("man", "dog"),
    },
}
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def rows_for(layout):
    blank = " [MASK]" * (layout == "encoder")
    return [
        {"text": start + TEXT + blank, "answer": "man", "versus": "dog"}
        | {"compare": start + COMPARE + blank, "subject": "dog"}
        for start in ("", "It was tall. ", "A man is mowing. ", "The grass. ", "but ", "old ")
    ]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for name in LAYOUTS:
        write_pairs(folder / f"{name}.jsonl", rows_for(name))
    return {name: tiny_run(folder / name, context=64, **how) for name, how in LAYOUTS.items()}


@pytest.fixture(autouse=True)
def any_answer_is_traced(monkeypatch):
    """A model with random weights knows no facts."""
    monkeypatch.setattr(tracing_facts, "KNOWN_FROM", 0)


@pytest.fixture
def run(runs):
    return runs["decoder"]


def explain(tfm, *arguments, **options):
    result = tfm("explain-prediction", *arguments, **options)
    assert result.code == 0, result.err
    return result.out


def numbers(tfm, *arguments, **options):
    return json.loads(explain(tfm, *arguments, "--json", **options))


def refused(tfm, *arguments):
    result = tfm("explain-prediction", *arguments)
    assert result.code != 0 and result.out == "" and result.err.count("Error: ") == 1, result
    return prose(result.err)


def every_view(layout):
    return [view for view in VIEWS if (layout, view) != ("post-norm", "attribution")]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_view_fits_the_screen_and_has_the_contracts_keys(tfm, runs, layout):
    own = {"lens": {"lens"}, "attribution": {"attribution"}, "patching": {"patching", "residual"}}
    own |= {"words": {"words", "baseline_logit_difference"}, "tracing": {"tracing"}}
    for view in every_view(layout):
        given = runs[layout], "--input", f"{runs[layout]}.jsonl", "--view", view
        for columns in (40, 80):
            assert widest(explain(tfm, *given, columns=columns)) <= columns, view
        data = numbers(tfm, *given)
        assert {"next", "answer", "logit_difference"} | own.get(view, set()) <= data.keys()
        assert data["answer"].keys() == {"token", "id", "probability"}
        if view == "attribution":
            whole = data["logit_difference"]
            assert sum(data["attribution"].values()) == pytest.approx(whole, abs=1e-4)
        if view == "lens":
            last = data["lens"][-1]["answer_probability"]
            assert last == pytest.approx(data["answer_probability"], abs=1e-6)
        if view == "patching":  # only one token differs, so before any block it holds everything
            assert data["residual_columns"] == ["changed", "others", "prediction"]
            first = rows_for(layout)[0]
            alone = numbers(tfm, runs[layout], first["text"], "--compare", first["compare"])
            assert sorted(map(abs, alone["residual"][0]))[-2:] == pytest.approx([0, 1], abs=1e-3)
            assert data["residual"][0][1:] == pytest.approx([0, 0], abs=1e-3)
        if view == "circuit":
            assert data["circuit"]["prompts"] == {"searched": 4, "held_out": 2}


def test_the_overview_is_one_screen_and_each_suggested_command_works(tfm, run):
    arguments, views = [run, TEXT], []
    assert len(explain(tfm, *arguments).splitlines()) <= 26
    for _ in range(4):
        command = explain(tfm, *arguments).rpartition("\ntfm ")[2].replace("\\\n", "")
        arguments = [COMPARE if x == "OTHER" else x for x in shlex.split(command)[1:]]
        views.append(numbers(tfm, *arguments)["view"])
    assert views == ["words", "lens", "attribution", "patching"]


def test_an_answer_is_found_with_or_without_its_space(tfm, run):
    assert numbers(tfm, run, TEXT, "--answer", "grass")["answer"]["token"] == " grass"
    assert numbers(tfm, run, TEXT, "--answer", "\\n")["answer"]["token"] == "\n"
    best, second, *_ = numbers(tfm, run, TEXT)["next"]
    assert numbers(tfm, run, TEXT, "--versus", best["token"])["answer"] == second


def test_part_of_a_character_is_named_by_its_bytes(tfm, run):
    assert numbers(tfm, run, TEXT, "--answer", "猫")["answer"]["token"].strip() == "猫"
    first = api.load(run).tokenizer.encode("猫")[0]
    assert numbers(tfm, run, TEXT, "--answer", "\\xe7")["answer"]["id"] == first
    assert "the[\\xe7]" in explain(tfm, run, TEXT, "--answer", "\\xe7")


def test_what_the_model_reads(tfm, runs, tmp_path):
    plain = numbers(tfm, runs["decoder"], "-", stdin=TEXT + "\n")["tokens"]
    assert "".join(plain) == TEXT
    started = numbers(tfm, runs["decoder"], TEXT, "--start-token")["tokens"]
    assert started == ["<|endoftext|>", *plain]
    translated = numbers(tfm, runs["translator"], TEXT, "--target", "The man")
    assert translated["tokens"][1:] == ["The", " man"] and translated["position"] == 2
    long = tfm("explain-prediction", runs["decoder"], "A man. " * 40 + TEXT, "--json")
    assert "its start is left out" in long.err
    assert "".join(json.loads(long.out)["tokens"]).endswith(TEXT)

    model = tiny_model(context=64)
    model.chat_template = TEMPLATE
    save_model(model, tmp_path / "chat")
    chat = "--chat", "--system", "Mow.", "--target", " The"
    tokens = numbers(tfm, tmp_path / "chat", "Why?", *chat)["tokens"]
    assert "".join(tokens) == "system: Mow.\nuser: Why?\nassistant: The"
    assert "\nWhy? →  The" in explain(tfm, tmp_path / "chat", "Why?", *chat)


@pytest.mark.parametrize(
    ("layout", "arguments", "message"),
    [
        ("decoder", [], "There is no text"),
        ("decoder", [TEXT, "--answer", " dog" * 40], "40 tokens, and there is room for 32"),
        ("decoder", [TEXT, "--answer", "dog", "--versus", " dog"], "are both"),
        ("decoder", [TEXT, "--compare", "The dog bites"], "compare: |The| dog| bites|"),
        ("decoder", [TEXT, "--compare", TEXT], "the same tokens"),
        ("decoder", [TEXT, "--view", "patching"], "Add --compare"),
        ("decoder", [TEXT, "--view", "circuit"], "Add --input"),
        ("decoder", [TEXT, "--head", "2.0"], "0.0 to 1.3"),
        ("decoder", [TEXT, "--top-p", "2"], "--top-p must be"),
        ("decoder", [TEXT, "--chat"], "no chat template"),
        ("decoder", [TEXT, "--target", "man"], "Leave out --target"),
        ("encoder", [TEXT], "Write [MASK]"),
        ("encoder", ["The [MASK] bites", "--compare", "The dog [MASK]"], "the same place"),
        ("translator", [TEXT, "--start-token"], "is for decoders"),
        ("post-norm", [TEXT, "--view", "attribution"], "use --view patching"),
        ("classifier", [TEXT, "--answer", "cat"], "no label 'cat'"),
    ],
)
def test_refusals_name_the_cause(tfm, runs, layout, arguments, message):
    assert message in refused(tfm, runs[layout], *arguments)


def test_a_table_gives_the_circuit_that_json_lines_do(tfm, run, tmp_path):
    with (tmp_path / "pairs.csv").open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, delimiter=";")
        writer.writerow(["Text", "Answer", "Versus", "Compare", "Subject"])
        writer.writerows(row.values() for row in rows_for("decoder"))
    found = [numbers(tfm, run, "--input", x) for x in (tmp_path / "pairs.csv", f"{run}.jsonl")]
    assert found[0] == found[1] and found[0]["circuit"]["heads"]


def test_a_prompt_on_each_line_is_averaged_as_records_are(tfm, run, tmp_path):
    prompts = ["Well, the dog bites the", "So, the grass was", "No, it would not"]
    (tmp_path / "a.txt").write_text("\n\n".join(prompts))
    records = write_pairs(tmp_path / "a.jsonl", [{"text": text} for text in prompts])
    expected = numbers(tfm, run, "--input", records, "--view", "overview")
    assert numbers(tfm, run, "--input", tmp_path / "a.txt") == expected
    assert numbers(tfm, run, "--input", "-", stdin="\n".join(prompts)) == expected
    (tmp_path / "a.csv").write_text("\n".join(prompts))
    assert "first row" in refused(tfm, run, "--input", tmp_path / "a.csv")


def test_unusable_rows_are_named(tfm, run, tmp_path):
    good, bad = rows_for("decoder"), {"text": TEXT, "compare": "The dog"}
    file = write_pairs(tmp_path / "pairs.jsonl", [bad, *good, *good])
    result = tfm("explain-prediction", run, "--input", file)
    assert result.code == 0 and "Skipped 1 of 13" in result.err and "line 1" in result.err
    assert "line 3" in refused(tfm, run, "--input", write_pairs(file, [*good[:2], bad]))
    write_pairs(file, [{"text": TEXT}])
    assert "no 'compare'" in refused(tfm, run, "--input", file, "--view", "circuit")
    assert "at least 3" in refused(tfm, run, "--input", write_pairs(file, good[:2] * 5))


@pytest.mark.parametrize("command", ["explain-attention", "explain-prediction"])
def test_the_users_own_code_runs_and_is_repeated_in_the_next_command(tfm, run, tmp_path, command):
    code = tmp_path / "even.py"
    code.write_text(
        "def softmax(x):\n    return x.isfinite() / x.isfinite().sum(-1, keepdim=True)\n"
    )
    arguments = command, run, TEXT, "--with", code, "--threads", "1", "--head", "1.1"
    data = json.loads(tfm(*arguments, "--json").out)
    weights = data["heads"]["1.1"][-1] if "heads" in data else data["attention"]["weights"]
    assert weights == pytest.approx([1 / len(weights)] * len(weights))
    assert "--with" in tfm(*arguments, "--view", "overview").out.rpartition("\ntfm ")[2]


def test_files(tfm, run, tmp_path):
    given = run, "--input", f"{run}.jsonl"
    explain(tfm, *given, "-o", tmp_path / "circuit.png")
    slides = sorted(tmp_path.glob("circuit*.png"))
    assert len(slides) == 3
    assert {struct.unpack(">II", x.read_bytes()[16:24]) for x in slides} == {(1920, 1080)}
    assert "--force" in refused(tfm, *given, "-o", tmp_path / "circuit.png")
    for view in VIEWS:
        for suffix in ("svg", "csv", "npz"):
            explain(tfm, *given, "--view", view, "-o", tmp_path / f"{view}.{suffix}")
    with (tmp_path / "patching.csv").open(encoding="utf-8", newline="") as file:
        cells = [row for row in csv.DictReader(file) if row["matrix"] == "heads"]
    saved = {f"{row['row']}.{row['column']}": float(row["value"]) for row in cells}
    assert saved == pytest.approx(numbers(tfm, *given, "--view", "patching")["patching"])


def test_each_page_opens_in_a_browser_and_the_text_stays_text(tfm, run, tmp_path):
    text = "<img src=x> <b>"
    with chromium(tmp_path / "profile") as browser:
        for view in VIEWS:
            page, others = tmp_path / f"{view}.html", ("--input", f"{run}.jsonl", "--view", view)
            others += ("--subject", "img") if view == "tracing" else ()
            explain(tfm, run, text, "--compare", text.replace("x", "y"), *others, "-o", page)
            browser.open(page)
            assert not browser.heard("Runtime.exceptionThrown")
            assert browser.evaluate("document.querySelectorAll('img, b').length") == 0
            assert text in browser.evaluate("document.title")
            widths = "[...document.querySelectorAll('svg')].map(svg => svg.getBBox().width)"
            assert browser.evaluate(f"Math.max(...{widths})") > 100  # a lone slide is hidden


def test_the_explorer_moves_over_views_answers_and_heads():
    prediction = api.explain_prediction(tiny_model(), TEXT)
    cursor = PredictionCursor(prediction)
    app = Explorer(cursor, DARK)

    async def script():
        async with app.run_test(size=(80, 24)) as pilot:

            async def after(*keys):
                await pilot.press(*keys)
                return prose(str(app.query_one("#view").render()))

            assert f"Head {prediction.result.effects.ranked_heads[1]} " in await after("right")
            assert "The logit lens" in await after("3", "down")
            assert cursor.explanation().answer == prediction.next[1]
            assert cursor.settings().arguments() == [
                "--view",
                "lens",
                "--answer",
                prediction.next[1].token,
            ]
            assert "--compare" in await after("5")
            assert "--input" in await after("6")

    asyncio.run(script())
