"""Run tests in Windows's CPython under Wine: those in SLICE, or what the arguments give to pytest.

It needs `wine` and `micromamba` on an x86-64 Linux. The first run sets up build/wine, which takes 1.4 GB.
"""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
HOME = ROOT / "build" / "wine"
PYTHON, VERSION = HOME / "python", "3.12"
FOR_TESTS = ["colorama", "hypothesis", "onnxruntime", "pytest"]
"""pip reads markers for the machine that it runs on, so it would miss that Windows needs colorama."""
SLICE = [
    "tests/runtime/jit/test_windows.py",
    "tests/runtime/jit/test_threads.py::test_results_are_bit_identical_for_any_number_of_threads",
    "tests/runtime/jit/test_threads.py::test_python_threads_share_a_session",
    "tests/runtime/test_starts.py",
]


def on_windows(*paths):
    return ";".join("Z:" + str(path).replace("/", "\\") for path in paths)


ENVIRONMENT = os.environ | {
    "WINEPREFIX": str(HOME / "prefix"),
    "WINEDEBUG": "-all",
    # Wine's own WMI and C library make `platform` and NumPy crash. The rest would open dialogues.
    "WINEDLLOVERRIDES": "mscoree,mshtml,wbemprox,winedbg.exe=;ucrtbase=n,b",
    "WINEPATH": on_windows(PYTHON, PYTHON / "Library" / "bin"),
    "PYTHONPATH": on_windows(ROOT / "src"),
    "PYTHONUNBUFFERED": "1",
}


def wine(*arguments):
    """Python under Wine cannot use a terminal or a file as its streams, so they are pipes."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(["wine", *arguments], env=ENVIRONMENT, cwd=ROOT, **pipes) as process:
        process.stdin.close()
        for chunk in iter(process.stdout.read1, b""):
            os.write(sys.stdout.fileno(), chunk)
    return process.returncode


def set_up():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    packages, installed = [*project["dependencies"], *FOR_TESTS], HOME / "installed"
    if installed.exists() and installed.read_text() == repr(packages):
        return
    shutil.rmtree(HOME, ignore_errors=True)
    HOME.mkdir(parents=True)
    conda = [
        "micromamba",
        "create",
        "-qy",
        "--platform",
        "win-64",
        "--override-channels",
        "-c",
        "conda-forge",
    ]
    subprocess.run([*conda, "-p", PYTHON, f"python={VERSION}"], check=True)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--no-warn-conflicts"]
    wheels = ["--platform=win_amd64", f"--python-version={VERSION}", "--only-binary=:all:"]
    target = ["--ignore-requires-python", "--upgrade", "--target", PYTHON / "Lib" / "site-packages"]
    subprocess.run([*pip, *wheels, *target, *packages], check=True)
    subprocess.run(["wine", "winecfg", "-v", "win10"], env=ENVIRONMENT, check=True)
    installed.write_text(repr(packages))


def download_silero():
    sys.path.insert(0, str(ROOT / "benchmarks"))
    import workloads

    workloads.WORKLOADS["Silero VAD"][0]()


def main():
    if missing := [name for name in ("wine", "micromamba") if not shutil.which(name)]:
        sys.exit(f"install {' and '.join(missing)} first")
    set_up()
    download_silero()
    return wine(PYTHON / "python.exe", "-m", "pytest", "-p", "no:cacheprovider", *(sys.argv[1:] or SLICE))


if __name__ == "__main__":
    sys.exit(main())
