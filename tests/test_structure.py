"""The layering of the packages, and what a quick command may import."""

import ast
import doctest
import graphlib
import importlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SOURCES = sorted(
    path for name in ("cli", "model", "tokenizer") for path in (ROOT / name).rglob("*.py")
)
# A module may import from its own layer and from those after it.
LAYERS = [
    ["tfm.model.api"],  # the way in for programs; its results draw themselves with cli's views
    ["tfm.cli"],
    ["tfm.model.training", "tfm.model.inspection"],
    ["tfm.model.exercises", "tfm.model.objectives"],
    ["tfm.model.evaluation"],
    ["tfm.model.data"],
    ["tfm.model.inference"],
    ["tfm.model.kernels"],
    ["tfm.model.storage"],
    ["tfm.model"],
    ["tfm.model.config"],
    ["tfm.tokenizer"],
]


def module_name(path):
    return ".".join(("tfm", *path.relative_to(ROOT).with_suffix("").parts)).removesuffix(
        ".__init__"
    )


def place(name):
    matches = [
        (p, depth)
        for depth, layer in enumerate(LAYERS)
        for p in layer
        if f"{name}.".startswith(f"{p}.")
    ]
    return max(matches, key=lambda match: len(match[0]))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_go_one_way():
    for path in SOURCES:
        own, depth = place(module_name(path))
        banned = {"transformers", "pickle"}
        banned |= set() if own == "tfm.cli" else {"typer", "rich", "textual"}
        banned |= {"torch"} if own in ("tfm.tokenizer", "tfm.model.config") else set()
        for name in imports(path):
            assert name.split(".")[0] not in banned, (path, name)
            if name.startswith("tfm."):
                assert place(name)[0] == own or place(name)[1] > depth, (path, name)


def test_no_module_imports_itself_through_others():
    """Imports inside functions and for type checking count too."""
    modules = {module_name(path): path for path in SOURCES}

    def home(name):
        return name if name in modules else name.rpartition(".")[0]

    graph = {
        module: {home(name) for name in imports(path)} & modules.keys()
        for module, path in modules.items()
    }
    assert "tfm.model.layers" in graph["tfm.model.transformer"]
    graphlib.TopologicalSorter(graph).prepare()  # raises an error that lists the circle


def test_no_import_is_hidden_in_a_string():
    """Only cli/app.py imports by name: it loads the one command that was asked for."""
    for path in set(SOURCES) - {ROOT / "cli" / "app.py"}:
        nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        calls = {ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)}
        assert not {call for call in calls if call.endswith(("import_module", "__import__"))}, path


def test_only_the_command_line_prints_or_exits():
    for path in SOURCES:
        nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        calls = {ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)}
        banned = {"torch.load", "torch.save"}
        banned |= (
            set() if place(module_name(path))[0] == "tfm.cli" else {"print", "exit", "sys.exit"}
        )
        assert not calls & banned, path


def test_examples_in_docstrings_are_true():
    modules = [module_name(path) for path in SOURCES if ">>> " in path.read_text(encoding="utf-8")]
    results = [doctest.testmod(importlib.import_module(name)) for name in modules]
    assert sum(r.attempted for r in results) > 10 and not any(r.failed for r in results)


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["--version"],
        ["tokenize", str(ROOT / "README.md"), "-o", "tokenizer.json"],
        ["train", "missing.txt", "-o", "run"],
        ["generate", "run", "--temperature", "-1"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_help_tokenizing_and_refusals_do_not_wait_for_torch(arguments, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "tfm.cli", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path).stderr
    loaded = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "typer" in loaded and "torch" not in loaded and "Traceback" not in log
