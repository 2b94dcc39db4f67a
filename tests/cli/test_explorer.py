"""The explorer, driven by key presses."""

import asyncio
import os
import select
import shlex
import subprocess
import sys

import pytest

from tests.support.explaining import ARCHITECTURES, SENTENCE, explain
from tests.support.models import tiny_model, tiny_run
from tfm.cli.explorer.app import Explorer, explore
from tfm.cli.explorer.cursor import AttentionCursor
from tfm.cli.views.ramps import DARK
from tfm.model import api


def explorer(architecture="decoder", palette=DARK, **flags):
    model = tiny_model(architecture=architecture)
    target = "The man bites" if architecture == "encoder-decoder" else None
    start = api.explain_attention(model, SENTENCE, target=target, **flags)
    return Explorer(AttentionCursor(start), palette)


def drive(app, script, size=(80, 24)):
    async def run():
        async with app.run_test(size=size) as pilot:
            await script(pilot)

    asyncio.run(run())


def shown(app):
    return str(app.query_one("#view").render())


def test_keys_move_over_words_layers_heads_and_views():
    app = explorer(head=["0.0"], token="tall")

    async def script(pilot):
        assert "tall looks at" in shown(app)
        await pilot.press("right", "right", "down", "]", "]", "[")
        assert "Head 1.1" in shown(app) and "it#1 looks at" in shown(app)
        await pilot.press("r")
        assert "it#1 is looked at by" in shown(app)
        await pilot.press("2", "left", "up")
        assert "Head 0.0" in shown(app) and "Each row is a token" in shown(app)
        await pilot.press("tab", "tab")
        assert "Q, K and V" in shown(app)

    drive(app, script)


def test_help_opens_and_closes_and_a_long_view_scrolls():
    app = explorer(view="steps")

    async def script(pilot):
        await pilot.press("?")
        assert "best head for this word" in shown(app)
        await pilot.press("escape", "pagedown")
        await pilot.pause()
        assert "Softmax" in shown(app)
        assert app.query_one("#page").scroll_y > 0

    drive(app, script)


def test_resizing_redraws_for_the_new_width():
    app = explorer(head=["0.0"])

    async def script(pilot):
        assert max(line.cell_len for line in app.lines) > 60
        await pilot.resize_terminal(44, 20)
        await pilot.pause()
        assert max(line.cell_len for line in app.lines) <= 43

    drive(app, script, size=(120, 30))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_moving_does_not_run_the_model_again(architecture):
    app, passes = explorer(architecture), []
    app.cursor.given.model.network.embedding.register_forward_hook(lambda *_: passes.append(1))

    async def script(pilot):
        await pilot.press("2", "right", "down", "m", "m", "m", "3", "right", "]", "b", "w", "r")
        assert not passes
        await pilot.press("4", "s", "s", "5", "6", "7")  # these take one pass, the first time
        first_visits = len(passes)
        for view in "1234567":
            await pilot.press(view, "down", "left")
            assert "layers" in shown(app) or "context" in shown(app)  # a title, not an error
        assert len(passes) == first_visits > 0

    drive(app, script)


def test_the_kind_of_attention_can_be_changed():
    app = explorer("encoder-decoder")

    async def script(pilot):
        for kind in ("cross", "encoder", "decoder", "cross"):
            assert f"{kind} attention" in shown(app).replace("-", " ")
            await pilot.press("k")

    drive(app, script)


def test_the_flags_left_behind_draw_the_same_view(tfm, tmp_path):
    app = explorer(palette=None)
    drive(app, lambda pilot: pilot.press("3", "left", "down", "]", "m", "w", "q"), size=(81, 24))
    printed = explain(tfm, tiny_run(tmp_path), SENTENCE, *app.cursor.settings().arguments())
    assert printed.partition("\n\n")[2].splitlines() == [line.plain for line in app.lines[3:]]


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_on_a_real_terminal_leaving_prints_the_command(tmp_path):
    run, (ours, its) = tiny_run(tmp_path), os.openpty()
    arguments = ["explain-attention", str(run), "The dog bites"]
    command = [sys.executable, "-m", "tfm.cli", *arguments, "--head", "0.0", "-i"]
    environment = os.environ | {"TERM": "xterm-256color", "COLUMNS": "80", "LINES": "24"}
    process = subprocess.Popen(command, stdin=its, stdout=its, stderr=its, env=environment)

    def read_until(wanted, seen=b""):
        while wanted not in seen:
            assert select.select([ours], [], [], 120)[0], seen
            seen += os.read(ours, 65536)
        return seen

    try:
        read_until(b"Head 0.0")
        os.write(ours, b"\x1b[B\x1b[C")  # down, right
        read_until(b"Head 1.1")
        os.write(ours, b"q")
        last = read_until(b"--head 1.1\r\n").decode(errors="replace")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(ours)
        os.close(its)
    assert shlex.split(last[last.rindex("tfm explain") :]) == ["tfm", *arguments, "--head", "1.1"]


@pytest.mark.parametrize(("architecture", "count"), [("decoder", 3), ("encoder-decoder", 2)])
def test_every_press_of_m_changes_the_measure(architecture, count):
    app = explorer(architecture, head=["0.0"])

    async def script(pilot):
        for measure in ["raw", "norm", "rollout"][:count] * 2:
            assert app.cursor.settings().measure == measure
            await pilot.press("m")

    drive(app, script)


def test_leaving_a_view_that_failed_goes_back_to_one_that_worked(monkeypatch):
    start, run = api.explain_prediction(tiny_model(), "The dog"), Explorer.run

    async def keys(pilot):
        await pilot.press("2", str(pilot.app.cursor.views.index("patching") + 1))
        assert "second text" in shown(pilot.app)
        await pilot.press("q")

    monkeypatch.setattr(Explorer, "run", lambda app: run(app, headless=True, auto_pilot=keys))
    assert explore(start).view == "next"
