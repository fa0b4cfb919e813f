"""The form that the user wants an export in."""

from dataclasses import dataclass

from onnxkiln.errors import InputError
from onnxkiln.exporting.platforms import Platform

PACKAGES = ("wheel", "wasm")
"""The forms that wrap the C. Each has a module of its name, with a function `render`."""
LANGUAGES = ("c", "python", *PACKAGES)
LIBRARIES = ("static", "shared")
WEIGHTS = ("auto", "embedded", "file")
MOST_THREADS = 64


@dataclass(frozen=True)
class Choices:
    name: str
    platform: Platform
    harness: bool
    single_header: bool
    library: str | None
    weights: str
    threads: int

    def __post_init__(self) -> None:
        if self.library not in (None, *LIBRARIES):
            raise InputError(f"the library is {self.library!r}; expected 'static' or 'shared'")
        if self.weights not in WEIGHTS:
            raise InputError(f"the weights are {self.weights!r}; expected 'auto', 'embedded' or 'file'")
        if type(self.threads) is not int or not 1 <= self.threads <= MOST_THREADS:
            raise InputError(
                f"the threads are {self.threads!r}; expected an integer from 1 to {MOST_THREADS}"
            )
        if self.threads > 1 and self.name in ("pthread", "sched", "stdatomic"):
            raise InputError(f"{self.name}.h would hide a header that threads need; choose another name")
        if self.platform.system == "wasi" and (self.threads > 1 or self.library == "shared"):
            raise InputError(
                "WASI has no threads and no shared libraries; ask for one thread and a static one"
            )

    def check_for(self, language: str, *, verifies: bool) -> None:
        """For a language other than C."""
        if language not in LANGUAGES:
            raise InputError(
                f"the language is {language!r}; expected one of {', '.join(map(repr, LANGUAGES))}"
            )
        if verifies or self != Choices(self.name, Platform.named(None), False, False, None, "auto", 1):
            raise InputError("an export to Python takes a name, dimensions and constants; the rest is for C")
