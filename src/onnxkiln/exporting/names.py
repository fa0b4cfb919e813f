"""An export's name, which is a file name, a prefix in C and a namespace in C++."""

import re
import warnings
from pathlib import Path

from onnxkiln.compiler.c.writer import identifier
from onnxkiln.errors import InputError

# C++'s keywords, common macros, and the headers that an export would hide from its own #include lines.
_TAKEN = re.compile(
    r"""alignas|alignof|and|and_eq|asm|auto|bitand|bitor|bool|break|case|catch|char|char\d+_t|class|compl
    |concept|const|const_cast|consteval|constexpr|constinit|continue|co_await|co_return|co_yield|decltype
    |default|delete|do|double|dynamic_cast|else|enum|explicit|export|extern|false|float|for|friend|goto|if
    |inline|int|long|mutable|namespace|new|noexcept|not|not_eq|nullptr|operator|or|or_eq|private|protected
    |public|register|reinterpret_cast|requires|return|short|signed|sizeof|static|static_assert|static_cast
    |struct|switch|template|this|thread_local|throw|true|try|typedef|typeid|typename|typeof|union|unsigned
    |using|virtual|void|volatile|wchar_t|while|xor|xor_eq
    |EOF|NULL|errno|linux|unix|std|stderr|stdin|stdout|(?i:kiln(_.*)?)
    |features|math|stddef|stdint|stdio|stdlib|string""",
    re.VERBOSE,
)
_HEADERS = """assert complex ctype error fcntl fenv inttypes limits link locale memory poll pthread regex
    sched search setjmp signal stdarg stdatomic stdbool strings syslog threads time unistd values wchar"""


def warn_of_hiding(name: str) -> None:
    if name in _HEADERS.split():
        warnings.warn(
            f"{name}.h hides the system's <{name}.h> where its folder is on the include path;"
            " another name (--name) avoids that",
            stacklevel=3,
        )


def for_file(path: Path | None) -> str:
    name = identifier(path.stem) if path else "model"
    return f"model_{name}" if _TAKEN.fullmatch(name) else name


def checked(name: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise InputError(f"the name is {name!r}; expected a letter, and then letters, digits or underscores")
    if _TAKEN.fullmatch(name):
        raise InputError(f"the name {name!r} already has a meaning in C or C++; choose another")
    return name
