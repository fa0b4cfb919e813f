"""The form that the user wants an export in."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from onnxkiln.errors import InputError
from onnxkiln.exporting.platforms import Platform

PACKAGES = ("wheel", "wasm")
"""The forms that wrap the C. Each has a module of its name, with a function `render`."""
LANGUAGES = ("c", "python", *PACKAGES)
LIBRARIES = ("static", "shared")
WEIGHTS = ("auto", "embedded", "file")
MOST_THREADS = 64
MOST_STEPS = 2**31 - 1


@dataclass(frozen=True)
class Choices:
    name: str
    platform: Platform
    harness: bool
    single_header: bool
    library: str | None
    weights: str
    threads: int
    carry: tuple[tuple[str, str], ...] = ()
    """Inputs, each with the output that feeds it next."""
    along: tuple[tuple[str, int], ...] = ()
    """Inputs that come in blocks, each with its axis."""
    initial: Mapping[str, Any] = field(default_factory=dict, hash=False)
    capacity: int | None = None
    """The most steps in a value that grows, and in a block."""
    block: int | None = None
    """The steps in every block."""

    @property
    def has_state(self) -> bool:
        return bool(self.carry or self.along)

    def __post_init__(self) -> None:
        self._check_state()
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
        bare = {"wasi": "WASI", "none": "a microcontroller"}.get(self.platform.system)
        if bare and (self.threads > 1 or self.library == "shared"):
            raise InputError(
                f"{bare} has no threads and no shared libraries; ask for one thread and a static one"
            )

    def _check_state(self) -> None:
        if not isinstance(self.initial, Mapping):
            kind = type(self.initial).__name__
            raise InputError(f"`initial` must map input names to values, but it is a {kind}")
        for what, steps in (("capacity", self.capacity), ("block", self.block)):
            if steps is not None and (type(steps) is not int or not 1 <= steps <= MOST_STEPS):
                raise InputError(f"the {what} is {steps!r}; expected an integer from 1 to {MOST_STEPS}")
        if not self.has_state and (self.initial or self.capacity):
            raise InputError("initial values and a capacity have no effect without carry or along")
        if self.block and not self.along:
            raise InputError("the block's length has no effect without along")

    def check_for(self, language: str, *, verifies: bool) -> None:
        """For a language other than C."""
        if language not in LANGUAGES:
            raise InputError(
                f"the language is {language!r}; expected one of {', '.join(map(repr, LANGUAGES))}"
            )
        if self.has_state:
            raise InputError("an export to Python keeps no state; export to C, or use session.stream")
        if verifies or self != Choices(self.name, Platform.named(None), False, False, None, "auto", 1):
            raise InputError("an export to Python takes a name, dimensions and constants; the rest is for C")
