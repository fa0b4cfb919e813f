"""A cache that is built into an image serves wherever that runs, and otherwise says why it does not."""

import os
import platform
import pwd
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import assert_same, model, node, normal, program

import onnxkiln
from onnxkiln import FallbackWarning, InferenceSession, ToolchainError
from onnxkiln.base import cpu
from onnxkiln.runtime.jit import cache, instructions, records, toolchain

FEEDS, W = {"x": normal(4, 30)}, normal(30, 20)
SERVICE = """
import os, sys, numpy, onnxkiln
from onnxkiln.runtime.jit import toolchain
{setup}
toolchain.run = lambda *_: sys.exit("it compiled")
y, = onnxkiln.InferenceSession("model.onnx", engine="native").run(None, dict(x=numpy.ones((4, 30), "f")))
print(onnxkiln.__file__, y.sum())
"""
NO_COMPILER = "sys.modules['ziglang'] = None"
BUILDER, SERVER = 54321, 54322
AVX512 = {"AVX512F", "AVX512_SKX", "AVX512_CLX", "AVX512VNNI"}

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can be other users")
on_avx2 = pytest.mark.skipif("AVX2" not in cpu.features(), reason="names x86's features")


def save(weights, **options):
    nodes = [node("MatMul", "x w", "h"), node("Neg", "h")]
    onnx.save(model(nodes, FEEDS, constants={"w": weights}), "model.onnx", **options)


def serve(setup="", **options):
    command = [sys.executable, "-c", SERVICE.format(setup=setup)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def assert_served(result):
    assert result.returncode == 0, result.stderr
    assert float(result.stdout.split()[-1]) == pytest.approx(-4 * W.sum(), abs=1e-3)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("built"))
        patch.setenv("ONNXKILN_CACHE_DIR", str(folder / "cache"))
        with tempfile.TemporaryDirectory(dir="/tmp") as public:  # pytest's own folders are private
            os.chmod(public, 0o755)
            save(W)
            os.chmod(path := shutil.copy("model.onnx", public), 0o644)
            warm = "import sys, onnxkiln; onnxkiln.InferenceSession(sys.argv[1], engine='native')"
            subprocess.run([sys.executable, "-c", warm, path], check=True, umask=0o002)
    return folder


@pytest.fixture(autouse=True)
def image(built, monkeypatch):
    """The model and its cache, in another place than where they were built."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        shutil.copytree(built, folder := Path(name), dirs_exist_ok=True)
        folder.chmod(0o755)
        (folder / "model.onnx").chmod(0o644)
        monkeypatch.chdir(folder)
        monkeypatch.setenv("ONNXKILN_CACHE_DIR", str(folder / "cache"))
        yield folder


@pytest.fixture
def no_compiler(monkeypatch):
    InferenceSession("model.onnx")  # the process has its bridge from now on
    monkeypatch.setitem(sys.modules, "ziglang", None)


@pytest.fixture
def compilations(monkeypatch):
    """The commands that compile a model."""
    InferenceSession("model.onnx")
    commands, run = [], toolchain.run
    monkeypatch.setattr(toolchain, "run", lambda *given: commands.append(given[0]) or run(*given))
    return commands


def with_features(monkeypatch, *, without=(), plus=()):
    features = (*(name for name in cpu.features() if name not in without), *plus)
    monkeypatch.setattr(cpu, "features", lambda: features)


def assert_native(weights=W):
    session = InferenceSession("model.onnx", engine="native")
    assert_same(session.run(None, FEEDS), [-FEEDS["x"] @ weights], atol=1e-5)


def assert_misses(reason, given="model.onnx", weights=W):
    with pytest.warns(FallbackWarning, match=f"{reason}.*; and there is no C compiler"):
        session = InferenceSession(given)
    assert_same(session.run(None, FEEDS), [-FEEDS["x"] @ weights], atol=1e-5)
    with pytest.raises(ToolchainError, match=reason):  # what the first attempt stored changes nothing
        InferenceSession(given, engine="native")


def install(site):
    """Copies of onnxkiln and of the compiler, with new times. The result is an environment that uses them."""
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(
        Path(onnxkiln.__file__).parent, site / "onnxkiln", ignore=ignored, copy_function=shutil.copy
    )
    (site / "ziglang").mkdir()
    (site / "ziglang" / "__init__.py").touch()
    shutil.copy(toolchain.zig(), site / "ziglang")
    return os.environ | {"PYTHONPATH": str(site)}


def become(user):
    """Python itself may be installed where only root can read it, so all that is needed is imported first."""
    return f"""
import importlib.resources, cloudpickle, filelock, onnxkiln.runtime.building
importlib.resources.files("onnxkiln"), onnxkiln.InferenceSession("model.onnx", engine="numpy")
os.setgroups([]), os.setgid({user}), os.setuid({user})
{NO_COMPILER}"""


def give(folder, user):
    for path in [folder, *folder.rglob("*")]:
        os.chown(path, user, user)


def test_it_survives_tar_and_moved_packages(image):
    environment = install(image / "site")
    with tarfile.open("layer.tar", "w", format=tarfile.GNU_FORMAT) as layer:  # which keeps whole seconds
        layer.add("cache")
    shutil.rmtree("cache")
    subprocess.run(["tar", "xf", "layer.tar"], check=True)
    os.utime(image / "site" / "ziglang" / "zig", (0, 0))
    assert_served(result := serve(env=environment))
    assert result.stdout.startswith(str(image / "site"))


def test_it_survives_the_removal_of_the_compiler():
    assert_served(serve(NO_COMPILER))


@as_root
def test_another_user_is_served_from_roots_cache():
    assert_served(serve(become(SERVER)))


@as_root
def test_another_users_cache_is_trusted_only_if_onnxkiln_is_theirs_too(image):
    environment = install(image / "site")
    give(image / "cache", BUILDER)
    assert f"is not trusted, as it belongs to user {BUILDER}" in serve(become(SERVER), env=environment).stderr
    give(image / "site", BUILDER)
    assert_served(serve(become(SERVER), env=environment))


@as_root
@pytest.mark.parametrize(
    ("pattern", "reason"), [("cache", "cannot read the cache"), ("cache/*", "cannot read")]
)
def test_a_user_who_may_not_read_it_is_told_so(image, pattern, reason):
    for path in image.glob(pattern):
        path.chmod(0o700)
    assert f"this user {reason}" in serve(become(SERVER)).stderr


def test_a_user_with_no_home_compiles_or_is_told_why_not(monkeypatch):
    def unknown(user):
        raise KeyError(user)

    for name in ("HOME", "XDG_CACHE_HOME", "ONNXKILN_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", unknown)
    assert_native()
    monkeypatch.setitem(sys.modules, "ziglang", None)
    assert_misses("this user has no home")


def test_code_that_others_can_write_to_is_not_used(image, no_compiler):
    for path in [*image.glob("cache/*.entry"), *image.glob("cache/*.so")]:
        path.chmod(0o664)
    assert_misses("a file that can be written to by others")


def test_weights_that_others_can_write_to_are_packed_again(image, no_compiler):
    (path,) = image.glob("cache/*.bin")
    path.chmod(0o666)
    assert_native()
    assert path.stat().st_mode & 0o022 == 0


@as_root
def test_a_file_that_another_user_left_is_not_used(image, no_compiler):
    for path in [*image.glob("cache/*.entry"), *image.glob("cache/*.so")]:
        os.chown(path, BUILDER, BUILDER)
    assert_misses(f"a file that belongs to user {BUILDER}")


def test_a_folder_that_others_can_write_to_is_not_used(image, no_compiler):
    (image / "cache").chmod(0o775)
    assert_misses("is not trusted, as it can be written to by others")


def test_an_entry_does_not_serve_under_another_models_name(image, no_compiler):
    ours = onnxkiln.session.source_of(InferenceSession("model.onnx")).digest
    save(2 * W)
    theirs = onnxkiln.session.source_of(InferenceSession("model.onnx", engine="numpy")).digest
    old, new = (records.digest(each.hex())[:16] for each in (ours, theirs))
    for path in image.glob("cache/*.entry"):
        path.rename(path.with_name(path.name.replace(old, new)))
    for path in image.glob("cache/*.sum"):
        path.unlink()
    assert_misses("it is damaged", weights=2 * W)


def test_a_feature_that_the_code_does_not_use_may_be_masked(monkeypatch, compilations):
    unused = {"VAES", "VPCLMULQDQ", "GFNI", "MOVBE", "AVX512VBMI", "AVX512VNNI", "AVXVNNI", "ASIMDDP", "SVE"}
    with_features(monkeypatch, without=unused)
    monkeypatch.setattr(cpu, "identity", lambda: "another model")
    assert_native()
    assert compilations == []


@on_avx2
def test_a_feature_that_it_uses_may_not(monkeypatch, no_compiler):
    with_features(monkeypatch, without={"FMA3"})
    assert_misses("it needs FMA3, which this machine lacks")


@on_avx2
def test_a_lesser_cpu_gets_code_of_its_own_and_both_are_kept(monkeypatch, compilations):
    with monkeypatch.context() as patch:
        with_features(patch, without={"AVX2", *AVX512})
        assert_native()
        assert_native()
    assert_native()
    (command,) = compilations
    assert "-mcpu=x86_64_v2" in command


@on_avx2
def test_a_better_cpu_compiles_if_it_can_and_makes_do_if_not(image, monkeypatch, compilations):
    shutil.rmtree("cache")
    with monkeypatch.context() as patch:
        with_features(patch, without={"AVX2", *AVX512})
        assert_native()

    def fail(*_):
        raise ToolchainError("the disk is read-only")

    with monkeypatch.context() as patch:
        patch.setattr(toolchain, "run", fail)
        assert_native()
    assert len(compilations) == 1
    assert_native()
    assert len(compilations) == 2


@on_avx2
def test_only_integer_products_need_the_dot_product(monkeypatch):
    with_features(monkeypatch, without=AVX512, plus=["AVXVNNI"])
    needs = []

    def note(sources, library, chosen):
        needs.append("AVXVNNI" in chosen.features)
        raise toolchain.CodeRejected("it need not run here")

    InferenceSession(model([node("Neg", "x")], FEEDS))
    monkeypatch.setattr(toolchain, "build", note)
    codes = {"x": np.ones((8, 64), np.uint8)}
    for proto in [
        model([node("MatMul", "x w")], FEEDS, constants={"w": normal(30, 21)}),
        model([node("MatMulInteger", "x w")], codes, constants={"w": np.ones((64, 32), np.int8)}),
    ]:
        with pytest.raises(toolchain.CodeRejected):
            InferenceSession(proto)
    assert needs == [False, True]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86's features")
@pytest.mark.parametrize("is_bundled", [True, False])
def test_the_compiler_is_allowed_no_feature_beyond_those_noted(monkeypatch, is_bundled):
    monkeypatch.setenv("ONNXKILN_CC", "" if is_bundled else program("gcc"))
    command = [*toolchain.command(instructions.best(dot_product=False)), "-E", "-dM", "-xc", os.devnull]
    macros = subprocess.check_output(command, text=True)
    assert ("__AVX2__" in macros) == ("AVX2" in cpu.features())
    assert not re.findall(r"__(?:SHA|AES|VAES|GFNI|ADX|MOVBE|SSE4A|AVX512VBMI|\w*VNNI)__", macros)


@pytest.mark.parametrize("chosen", [*instructions._WITH_DOT_PRODUCT.values()], ids=lambda x: x.zig_name)
@pytest.mark.parametrize("is_bundled", [True, False])
def test_each_dot_product_can_be_turned_on(chosen, is_bundled):
    triple = f"{'aarch64' if 'ASIMD' in chosen.features else 'x86_64'}-linux-gnu"
    bundled = [toolchain.zig(), "cc", "-target", triple, f"-mcpu={chosen.zig_name}"]
    plain = [toolchain.zig(), "clang", "-target", triple, *(x for x in chosen.flags if "tune" not in x)]
    command = [*(bundled if is_bundled else plain), "-E", "-dM", "-xc", os.devnull]
    assert re.search("VNNI__|DOTPROD", subprocess.check_output(command, text=True))


def test_code_from_the_users_compiler_outlives_it(monkeypatch):
    monkeypatch.setenv("ONNXKILN_CC", shutil.copy(shutil.which("nice"), "./wrapper") + f" {program('gcc')}")
    shutil.rmtree("cache")
    assert_native()
    os.remove("wrapper")
    assert_native()
    monkeypatch.delenv("ONNXKILN_CC")
    monkeypatch.setitem(sys.modules, "ziglang", None)
    assert_native()


def test_the_users_own_machine_flags_tie_the_code_to_this_cpu(monkeypatch, no_compiler):
    shutil.rmtree("cache")
    with monkeypatch.context() as patch:
        patch.setenv("ONNXKILN_CC", f"{program('gcc')} -mtune=native")
        assert_native()
    monkeypatch.setattr(cpu, "identity", lambda: "another model")
    assert_misses("it needs the CPU model")


def test_another_model_is_a_miss(no_compiler):
    save(W[:, :7])
    assert_misses("does not have this model", weights=W[:, :7])
    assert_misses("keeps only models that are files", Path("model.onnx").read_bytes(), W[:, :7])


def test_other_external_data_is_a_miss(image, monkeypatch):
    save(W, save_as_external_data=True, location="w.bin", size_threshold=0)
    assert_native()
    Path("w.bin").write_bytes((2 * W).tobytes())
    monkeypatch.setitem(sys.modules, "ziglang", None)
    for path in image.glob("cache/*.sum"):
        path.unlink()
    assert_misses("built from other external data", weights=2 * W)


def test_other_weights_need_no_compiler_if_the_code_is_the_same(no_compiler):
    save(2 * W)
    assert_native(2 * W)


def test_another_version_of_onnxkiln_is_a_miss(monkeypatch, no_compiler):
    monkeypatch.setattr(cache, "own_code", lambda: b"a later release")
    assert_misses("built with another version of onnxkiln")


def test_another_version_of_python_is_a_miss(monkeypatch, no_compiler):
    monkeypatch.setattr(records, "EXTENSION_SUFFIXES", [".cpython-399.so"])
    assert_misses("built with another platform or version of Python")


def test_a_call_that_was_not_warmed_is_a_miss(no_compiler):
    with pytest.raises(ToolchainError, match="has this model, but was not warmed with this kind of call"):
        InferenceSession("model.onnx", engine="native").run(["h"], FEEDS)


def test_a_damaged_entry_is_named(image, no_compiler):
    for path in [*image.glob("cache/*.entry"), *image.glob("cache/*.so")]:
        path.write_bytes(path.read_bytes()[:-1])
    assert_misses(r"it is damaged \(\w+\.entry")


def test_a_lost_bridge_is_named(image):
    for path in image.glob("cache/*.sum"):
        path.unlink()
    assert "does not have a library that the model needs" in serve(NO_COMPILER).stderr
