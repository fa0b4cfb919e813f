"""External data, which must lie inside the model's folder."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # a start from the cache finds the files without importing onnx
    import onnx


def contents(proto: onnx.TensorProto, model_path: Path, nbytes: int) -> bytes:
    """A copy, so that a file that changes later cannot reach into a session."""
    entries = {entry.key: entry.value for entry in proto.external_data}
    path, offset = located(model_path, entries.get("location", "")), int(entries.get("offset") or 0)
    if int(entries.get("length") or nbytes) != nbytes:
        raise ValueError(f"its external data has {entries['length']} bytes, and its shape needs {nbytes}")
    if not 0 <= offset <= path.stat().st_size - nbytes:
        raise ValueError(f"{path} is too short to have {nbytes} bytes at offset {offset}")
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(nbytes)


def located(model_path: Path, location: str) -> Path:
    """If the model is a link, its data may be a link into the same folder.

    In a Hugging Face cache, the files of a snapshot are links to the folder `blobs` beside it.
    """
    try:
        folder, path = model_path.parent.resolve(), (model_path.parent / location).resolve()
        real_folder = model_path.resolve().parent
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
