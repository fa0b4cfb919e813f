"""The wheel as a file: its name, its metadata and its zip."""

import base64
import hashlib
import io
import keyword
import re
import sys
import zipfile
from collections.abc import Mapping

from onnxkiln.errors import InputError

_PYTHON = "cp311-abi3"
_ALSO_STANDARD = """annotationlib compression profiling test sitecustomize usercustomize aifc asynchat
    asyncore audioop cgi cgitb chunk crypt distutils imghdr imp lib2to3 mailcap msilib nis nntplib
    ossaudiodev pipes smtpd sndhdr spwd sunau telnetlib uu xdrlib"""
"""Modules that only some versions of Python have, or that `sys.stdlib_module_names` leaves out."""
_NEEDED = ("numpy", "onnx", "onnxkiln", "onnxruntime", "pip", "setuptools")
_READABLE_FILE = 0o100644
_UNIX = 3


def check_name(name: str) -> None:
    """It is already known to be an identifier."""
    reasons = {
        "would hide a standard module": name in sys.stdlib_module_names or name in _ALSO_STANDARD.split(),
        "would replace the package of that name": name.lower() in _NEEDED,
        "is a keyword of Python": keyword.iskeyword(name),
        "ends in an underscore, which no package's may": name.endswith("_"),
    }
    for reason, holds in reasons.items():
        if holds:
            raise InputError(f"the name {name!r} {reason}; choose another with --name")


def render(name: str, platform_tag: str, files: Mapping[str, bytes]) -> dict[str, bytes]:
    """The version has a digest of the files. With the same version, pip would keep an older model."""
    record = "".join(_record(path, files[path]) for path in sorted(files))
    version = f"1.0+h{hashlib.sha256(record.encode()).hexdigest()[:12]}"
    stem, tag = f"{re.sub('_+', '_', name).lower()}-{version}", f"{_PYTHON}-{platform_tag}"
    metadata = {
        f"{stem}.dist-info/METADATA": _headers(
            ("Metadata-Version", "2.1"),
            ("Name", name),
            ("Version", version),
            ("Summary", "An ONNX model, compiled by onnxkiln."),
            ("Requires-Python", ">=3.11"),
            ("Requires-Dist", "numpy>=2,<3"),
        ),
        f"{stem}.dist-info/WHEEL": _headers(
            ("Wheel-Version", "1.0"), ("Generator", "onnxkiln"), ("Root-Is-Purelib", "false"), ("Tag", tag)
        ),
    }
    record += "".join(_record(*entry) for entry in metadata.items()) + f"{stem}.dist-info/RECORD,,\n"
    entries = [*sorted(files.items()), *metadata.items(), (f"{stem}.dist-info/RECORD", record.encode())]
    return {f"{stem}-{tag}.whl": _zipped(entries)}


def _record(path: str, data: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
    return f"{path},sha256={digest},{len(data)}\n"


def _headers(*pairs: tuple[str, str]) -> bytes:
    return "".join(f"{key}: {value}\n" for key, value in pairs).encode()


def _zipped(entries: list[tuple[str, bytes]]) -> bytes:
    """Nothing is compressed: weights hardly shrink, and the bytes would depend on the version of zlib."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for path, data in entries:
            entry = zipfile.ZipInfo(path)  # dated 1980
            entry.create_system, entry.external_attr = _UNIX, _READABLE_FILE << 16
            archive.writestr(entry, data)
    return buffer.getvalue()
