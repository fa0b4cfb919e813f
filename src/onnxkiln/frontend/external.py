"""External data, which must lie inside the model's folder."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from onnxkiln.frontend.contents import BLOCK, Contents, File, Memory, has_spare_handles


@dataclass(frozen=True, eq=False)
class ModelFiles:
    """Where a model's tensors have their data. Each file is opened once."""

    path: Path | None
    model: Contents | None = None
    attached: Mapping[str, bytes] = field(default_factory=dict)
    """The external files that came with the model, and not from its folder."""
    hashed: bool = False
    opened: dict[str, Contents] = field(default_factory=dict)
    """The external files so far, by their locations."""
    folder: Path | None = None
    """Where they are, if not beside the model."""

    def can_open(self, location: str) -> bool:
        return self.path is not None or self.folder is not None or location in self.attached

    def open(self, location: str) -> Contents:
        if location in self.opened:
            return self.opened[location]
        if location in self.attached:
            return self.opened.setdefault(location, Memory(self.attached[location]))
        if (folder := self.folder or (self.path and self.path.parent)) is None:
            raise ValueError("open the model by its path")
        path = located(folder, location, None if self.folder else self.path)
        if path.stat().st_size < BLOCK:
            return self.opened.setdefault(location, Memory(path.read_bytes()))
        return self.opened.setdefault(location, File(path, hashed=self.hashed, hold=has_spare_handles()))


def located(folder: Path, location: str, model_path: Path | None) -> Path:
    """If the model is a link, its data may be a link into the same folder.

    In a Hugging Face cache, the files of a snapshot are links to the folder `blobs` beside it.
    """
    try:
        folder, path = folder.resolve(), (folder / location).resolve()
        real_folder = folder if model_path is None else model_path.resolve().parent
    except (RuntimeError, ValueError, TypeError) as error:
        # A cycle of links, a NUL, or bytes that are no text.
        raise ValueError(f"cannot find the external data {location!r}: {error}") from error
    blobs = [parent.with_name("blobs") for parent in folder.parents if parent.name == "snapshots"]
    is_plain = ".." not in Path(location).parts and not Path(location).is_absolute()
    is_linked = is_plain and (path.is_relative_to(real_folder) or path.parent in blobs)
    if not (path.is_relative_to(folder) or is_linked):
        raise ValueError(
            f"the external data {location!r} leads to {path}, which is outside the model's folder"
        )
    if not path.is_file():
        raise ValueError(f"the external data {location!r} is missing: there is no file {path}")
    return path
