"""The user's paths and words in a run's config.json, which are stored under data/ instead.

A run that is shared without data/ then says nothing about the machine that it was trained on.
"""

import os
from pathlib import Path
from typing import Any

HIDDEN = "(private)"  # stands in config.json for a value that is stored under data/

Tree = dict[str, Any]  # a JSON object


def split_private(stored: Tree, earlier: Tree) -> tuple[Tree, Tree]:
    """What config.json may show, and the private values at the same places in a tree of their own.

    What was private `earlier` stays so, even if its file is gone.

    >>> split_private({"training": {"given": {"valid": Path("diary.txt"), "seed": 1}}}, {})
    ({'training': {'given': {'valid': '(private)', 'seed': 1}}},\
 {'training': {'given': {'valid': 'diary.txt'}}})
    """
    return _split(stored, earlier, ())


def with_private(public: Tree, private: Tree) -> Tree:
    """The inverse of `split_private`."""
    whole = dict(public)
    for key, value in private.items():
        nested = isinstance(value, dict) and isinstance(public.get(key), dict)
        whole[key] = with_private(public[key], value) if nested else value
    return whole


def _split(tree: Tree, earlier: Tree, place: tuple[str, ...]) -> tuple[Tree, Tree]:
    public: Tree = {}
    private: Tree = {}
    for key, value in tree.items():
        if key == "sources" and place[:1] == ("training",) and value:  # checksums, by path
            public[key], private[key] = {}, value
        elif isinstance(value, dict):
            public[key], inner = _split(value, earlier.get(key, {}), (*place, key))
            if inner:
                private[key] = inner
        elif isinstance(value, list | tuple):
            public[key] = value
            if key in earlier or any(_is_private(item, (*place, key)) for item in value):
                public[key] = [HIDDEN] * len(value)
                private[key] = [str(item) if isinstance(item, Path) else item for item in value]
        elif key in earlier or _is_private(value, (*place, key)):
            public[key], private[key] = HIDDEN, str(value)
        else:
            public[key] = value
    return public, private


def _is_private(value: object, place: tuple[str, ...]) -> bool:
    if isinstance(value, Path):
        return True
    if not isinstance(value, str) or not value or place[0] not in ("training", "base"):
        return False
    if place[-1] == "system":
        return True
    # Elsewhere a word such as "linear" is a choice, even if a file has that name too.
    typed_by_user = "given" in place or place[-1] in ("start_from", "name")
    path = os.path.expanduser(value)  # noqa: PTH111 - Path's own fails on an unknown ~user
    exists = os.path.lexists(path) or os.path.lexists(path.rpartition("@")[0])  # RUN@last
    return typed_by_user and (exists or Path(path).is_absolute())
