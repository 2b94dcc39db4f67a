"""How an explanation draws itself in Jupyter and saves itself as a picture.

Drawing belongs to `tfm.cli`, which this package does not import. So a result only names its view,
and the name is looked up at the moment when somebody asks for a picture.
"""

from os import PathLike
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar, Literal


class Drawable:
    drawn_by: ClassVar[str]  # "module:function" of a function from this result to a `Report`

    def save(
        self,
        path: str | PathLike[str],
        *,
        theme: Literal["dark", "light"] = "dark",
        force: bool = False,
    ) -> list[Path]:
        """Write what `-o path` would, and return the files: a view may take several slides."""
        return resolve_name("tfm.cli.output.files:save")(self._report(), Path(path), theme, force)

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, str]:
        return resolve_name("tfm.cli.output.notebook:mime_bundle")(self._report())

    def _report(self) -> Any:
        return resolve_name(self.drawn_by)(self)
