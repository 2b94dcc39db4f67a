"""The words in subtitles and notebooks, without their time codes, markup and stored pictures."""

import html
import itertools
import re

from tfm.tokenizer.common.errors import NotTextError, TfmError
from tfm.tokenizer.common.limits import MAX_JSON_BYTES, MAX_SMALL_FILE
from tfm.tokenizer.readers.source import Source

_TIME = r"\d+:\d+:\d+[,.]\d+"
# pysubs2's name for each kind of subtitles, and how such a file begins.
_SUBTITLES = {
    "vtt": re.compile(r"\s*+WEBVTT\b"),
    # The second form is YouTube's SBV, which the same parser reads.
    "srt": re.compile(rf"\s*+(?:\d+ *\n\s*+)?{_TIME}(?: *-->|,{_TIME} *\n)"),
    "ass": re.compile(r"\s*+\[Script Info\]"),
    "microdvd": re.compile(r"\s*+\{\d+\}\{\d+\}.*\n+\{\d+\}\{\d+\}"),
}
_NOTEBOOK = re.compile(r'\s*+\{\s*"(?:cells"\s*:\s*\[|nbformat"\s*:)')
_WORD_TIME = re.compile(r"<[\d:]+\.\d{3}>")  # automatic captions time each word
# Tags such as <i> and {\an8}. pysubs2 would also remove the middle of "a < b and c > d".
_MARKUP = re.compile(r"</?[a-zA-Z][^<>\n]*>|\{\\[^{}\n]*\}")
_EMBEDDED_FILE = re.compile(r"data:[\w/+.-]+;base64,[A-Za-z0-9+/=]+")
_AS_IT_STANDS = "read it as it stands with --input-format text"


def find_document_format(source: Source, start: str) -> str | None:
    """Whether the file's name or its `start` shows "subtitles" or a "notebook"."""
    if source.suffix in (".srt", ".vtt", ".ass", ".ssa") or _subtitle_kind(start):
        return "subtitles"
    is_notebook = _NOTEBOOK.match(start) and ('"cell_type"' in start or '"nbformat"' in start)
    return "notebook" if source.suffix == ".ipynb" or is_notebook else None


def read_subtitles(source: Source) -> str:
    """The lines that are spoken in SRT, WebVTT, SubStation or MicroDVD subtitles."""
    import pysubs2

    text = source.text(MAX_SMALL_FILE, "Split it into one file for each film, and give the folder")
    kind = _subtitle_kind(text) or {".vtt": "vtt", ".srt": "srt"}.get(source.suffix, "ass")
    text, rolls = _WORD_TIME.subn("", text.replace("\ufeff", ""))  # joined files keep their marks
    # MicroDVD counts frames, so pysubs2 needs a rate unless the first line has one. Any will do.
    fps = None if re.match(r"\s*\{1\}\{1\}", text) else 25
    try:
        events = pysubs2.SSAFile.from_string(text, kind, fps=fps, keep_html_tags=True)
    except (pysubs2.Pysubs2Error, ValueError, KeyError):
        events = pysubs2.SSAFile()
    if kind in ("srt", "vtt"):
        cues = [_MARKUP.sub("", event.text.replace(r"\N", "\n")) for event in events]
    else:
        cues = [event.plaintext for event in events if event.is_text]
    if text.strip() and not cues:
        raise NotTextError(f"{source.name} has no subtitles in it. Mend it, or {_AS_IT_STANDS}.")
    if kind == "vtt":  # a blank line ends a cue; pysubs2 adds notes and the next cue's name to it
        cues = [html.unescape(cue.partition("\n\n")[0]) for cue in cues]
    lines = [line.strip() for cue in cues for line in cue.split("\n") if line.strip()]
    if rolls:  # automatic captions repeat each line as it rolls up the screen
        lines = [line for line, _ in itertools.groupby(lines)]
    return "".join(line + "\n" for line in lines)


def read_notebook(source: Source) -> str:
    """The prose and code in a Jupyter notebook's cells, without their outputs."""
    import nbformat

    text = source.text(MAX_JSON_BYTES, "Clear its outputs in Jupyter, and save it again")
    try:
        # Not `nbformat.reads`, which also logs every harmless breach of the schema.
        notebook = nbformat.convert(nbformat.reader.reads(text), to_version=4)
        cells = [_EMBEDDED_FILE.sub("", cell.source).strip("\n") for cell in notebook.cells]
        words = "\n".join(cell + "\n" for cell in cells if cell.strip())
        return words.encode(errors="replace").decode()  # JSON can spell half an emoji
    except Exception as error:  # nbformat lets any error out of a file that is not a notebook
        raise TfmError(
            f"{source.name} is not a valid Jupyter notebook. Save it again, or {_AS_IT_STANDS}."
        ) from error


def _subtitle_kind(start: str) -> str | None:
    return next((kind for kind, opening in _SUBTITLES.items() if opening.match(start)), None)
