"""Slides from -o, and what an explanation looks like in a real Jupyter kernel."""

import re
import struct
import zlib
from xml.etree import ElementTree

import pytest

from tests.support.explaining import SENTENCE, VIEWS, explain, make_runs

SHORT = "The dog bites the man"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return make_runs(tmp_path_factory.mktemp("runs"))


@pytest.fixture
def run(runs):
    return runs["decoder"]


def deck(first):
    """The slides that were written for this name, in order."""
    count = len(list(first.parent.glob(f"{first.stem}*{first.suffix}")))
    return [first, *(first.with_stem(f"{first.stem}-{n}") for n in range(2, count + 1))]


def png_chunks(path):
    data, at, chunks = path.read_bytes(), 8, []
    while at < len(data):
        (size,) = struct.unpack_from(">I", data, at)
        chunk = data[at + 4 : at + 8 + size]
        assert struct.unpack_from(">I", data, at + 8 + size) == (zlib.crc32(chunk),)
        chunks.append((chunk[:4], chunk[4:]))
        at += size + 12
    return chunks


@pytest.mark.parametrize(
    "flags",
    [["--view", view] for view in VIEWS]
    + [["--head", "0.1"], ["--layer", "1"], ["--ablate", "0.1"], ["--compare", "The man bites"]],
    ids=" ".join,
)
def test_every_slide_is_16_to_9_and_its_smallest_letters_are_12_points(tfm, run, tmp_path, flags):
    explain(tfm, run, SHORT, *flags, "-o", tmp_path / "a.svg")
    for path in deck(tmp_path / "a.svg"):
        root, text = ElementTree.parse(path).getroot(), path.read_text("utf-8")
        assert root.get("viewBox") == "0 0 1920 1080" and root.find("{*}title").text
        found = re.search(r"translate\(([\d.]+) ([\d.]+)\) scale\(([\d.]+)\)", text)
        left, top, scale = map(float, found.groups())
        assert left >= 60 and top >= 100  # it is centred, so it also ends inside the slide
        assert 14 * scale >= 24  # pixels, of which two make a point


def test_a_png_is_a_valid_picture_of_the_slide(tfm, run, tmp_path):
    explain(tfm, run, SHORT, "--head", "0.1", "--theme", "light", "-o", tmp_path / "a.png")
    chunks = png_chunks(tmp_path / "a.png")
    assert struct.unpack(">II", chunks[0][1][:8]) == (1920, 1080)
    image = pytest.importorskip("PIL.Image").open(tmp_path / "a.png").convert("RGB")
    assert image.getpixel((5, 5)) == (255, 255, 255)
    assert len(image.crop((60, 40, 900, 120)).getcolors(1 << 16)) > 20  # the title's letters
    assert (16, 31, 87) in {colour for _, colour in image.getcolors(1 << 20)}  # a weight of 1


def test_the_lesson_has_a_slide_for_each_step(tfm, run, tmp_path):
    result = tfm("explain-attention", run, SHORT, "--view", "steps", "-o", tmp_path / "a.svg")
    titles = [ElementTree.parse(x).find("{*}title").text for x in deck(tmp_path / "a.svg")]
    assert titles == [
        *("1. Tokens", "2. Embeddings and positions", "3. Q, K and V", "4. Q·Kᵀ"),
        *("5. Scale by √d", "6. Mask", "7. Softmax", "8. Weighted sum of V", "9. Join the heads"),
    ]
    assert "9 slides" in result.err and "a-9.svg" in result.err


@pytest.mark.parametrize("suffix", [".svg", ".png"])
def test_force_replaces_later_slides_only_if_tfm_wrote_them(tfm, run, tmp_path, suffix):
    first, second = tmp_path / f"a{suffix}", tmp_path / f"a-2{suffix}"
    arguments = "explain-attention", run, SHORT, "--ablate", "0.1", "-o", first
    second.write_text("mine")
    assert tfm(*arguments, "--force").code == 1
    assert second.read_text() == "mine" and not first.exists()
    second.unlink()
    assert tfm(*arguments).code == 0
    first.unlink()
    assert "--force" in tfm(*arguments).err
    assert tfm(*arguments, "--force").code == 0


@pytest.mark.parametrize("way", ["itself", "hard link", "symbolic link", "the run's config"])
def test_not_even_force_replaces_what_the_command_reads(tfm, run, tmp_path, way):
    source = output = tmp_path / "text.json"
    source.write_text(SHORT)
    if "link" in way:
        output = tmp_path / "link.json"
        try:
            (output.hardlink_to if way == "hard link" else output.symlink_to)(source)
        except OSError:
            pytest.skip("this file system has no links")
    elif way != "itself":
        output = run / "config.json"
    before = output.read_bytes()
    result = tfm("explain-attention", run, "--input", source, "-o", output, "--force")
    assert result.code != 0 and result.err.count("\n") == 1
    assert output.read_bytes() == before and source.read_text() == SHORT


def test_explanations_draw_themselves_in_a_real_kernel(run):
    manager = pytest.importorskip("jupyter_client.manager")
    kernel, client = manager.start_new_kernel(startup_timeout=300)

    def cell(code):
        outputs = []
        reply = client.execute_interactive(code, output_hook=outputs.append, timeout=300)
        assert reply["content"]["status"] == "ok", reply["content"]
        results = [x["content"]["data"] for x in outputs if x["msg_type"] == "execute_result"]
        return results[0] if results else None

    def picture(code):
        return " ".join(ElementTree.fromstring(cell(code)["image/svg+xml"]).itertext())

    try:
        cell(f"import sys; from tfm.model import api; model = api.load({str(run)!r})")
        cell("api.generate(model, 'The', max_tokens=1); api.attention(model, 'The').weights;")
        assert cell("[x for x in sys.modules if x.startswith('tfm.cli')]")["text/plain"] == "[]"
        cell(f"lesson = api.explain_attention(model, {SENTENCE!r}, view='steps')")
        assert "7. Softmax" in picture("lesson")
        assert "7. Softmax" in cell("lesson")["text/plain"]
        assert "Head 1.2" in picture("api.attention(model, '<b>The dog', heads=['1.2'])")
        assert "The logit lens" in picture("api.explain_prediction(model, 'The dog', view='lens')")
        assert "Token embedding" in picture("api.architecture(model)")
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


def test_the_rest_of_a_longer_deck_is_named_and_kept(tfm, run, tmp_path):
    explain(tfm, run, SHORT, "--view", "steps", "-o", tmp_path / "a.svg")
    before = deck(tmp_path / "a.svg")
    done = tfm("explain-attention", run, SHORT, "--head", "0.1", "-o", before[0], "--force")
    assert f"also had {before[1]} to {before[-1]}." in done.err
    assert deck(before[0]) == before
