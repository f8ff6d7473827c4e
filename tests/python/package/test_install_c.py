"""The C library as `cmake --install` leaves it, after it has been moved to another prefix."""

import re
import shlex
import shutil

import pytest
from commands import require, run

PROJECT = """
cmake_minimum_required(VERSION 3.20)
project(user LANGUAGES C)
find_package(megaweave 0.1 REQUIRED)
add_executable(shared moe_layer.c)
target_link_libraries(shared PRIVATE megaweave::megaweave m)
add_executable(static moe_layer.c)
target_link_libraries(static PRIVATE megaweave::megaweave_static m)
"""


@pytest.fixture(scope="module")
def prefix(build_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", build_dir, "--prefix", folder / "first", DESTDIR=None)
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="module")
def libraries(prefix):
    [static] = prefix.rglob("libmegaweave.a")
    return static.parent


@pytest.fixture
def example(checkout, tmp_path):
    return shutil.copy(checkout / "examples/moe_layer.c", tmp_path)


def needed(binary):
    return set(re.findall(r"\(NEEDED\).*\[(.+)\]", run("readelf", "-d", binary, LC_ALL="C")))


def assert_runs(prefix, program, shared):
    assert ("libmegaweave.so.0" in needed(program)) == shared
    output = run(prefix / "bin/mwrun", "-n", 2, program, 3, cwd=program.parent)
    assert sorted(re.findall(r"(?m)^rank (\d).* ok$", output)) == ["0", "1"]


def test_with_cmake(prefix, example, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    run("cmake", "-B", "build", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=tmp_path)
    run("cmake", "--build", "build", cwd=tmp_path)
    assert_runs(prefix, tmp_path / "build/shared", shared=True)
    assert_runs(prefix, tmp_path / "build/static", shared=False)


@pytest.mark.parametrize("shared", [True, False], ids=["shared", "static"])
def test_with_pkg_config(prefix, libraries, example, tmp_path, shared):
    require("pkg-config")
    query = ["pkg-config", "--cflags", "--libs", "megaweave", *([] if shared else ["--static"])]
    flags = shlex.split(run(*query, PKG_CONFIG_PATH=libraries / "pkgconfig"))
    if shared:
        flags += [f"-Wl,-rpath,{libraries}", "-lm"]
    else:
        flags[flags.index("-lmegaweave")] = "-l:libmegaweave.a"
    run("cc", "-std=c11", example, *flags, "-o", tmp_path / "program")
    assert_runs(prefix, tmp_path / "program", shared)


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_tutorial(prefix, libraries, checkout, tmp_path, ranks):
    require("pkg-config")
    source = checkout / "examples/tensor_parallel.c"
    assert len(source.read_text().splitlines()) < 150
    query = ("pkg-config", "--cflags", "--libs", "megaweave")
    flags = shlex.split(run(*query, PKG_CONFIG_PATH=libraries / "pkgconfig"))
    program = tmp_path / "program"
    run(
        "cc", shutil.copy(source, tmp_path), *flags, f"-Wl,-rpath,{libraries}", "-lm", "-o", program
    )
    output = run(prefix / "bin/mwrun", "-n", ranks, program, MEGAWEAVE_CHECK="1")
    assert output.count(", ok") == ranks


@pytest.mark.parametrize(
    "compiler", [("cc", "-xc", "-std=c11"), ("c++", "-xc++", "-std=c++11")], ids=["C", "C++"]
)
def test_each_header_compiles_alone(prefix, tmp_path, compiler):
    require(compiler[0])
    for header in (prefix / "include/megaweave").iterdir():
        include = f"#include <megaweave/{header.name}>\n"
        (tmp_path / f"{header.stem}.c").write_text(f"{include}{include}int not_empty;\n")
    strict = ("-Wall", "-Wextra", "-Wpedantic", "-Werror", "-fsyntax-only")
    run(*compiler, *strict, "-I", prefix / "include", *tmp_path.glob("*.c"))


def defined_symbols(*arguments):
    lines = run("nm", "--defined-only", "--extern-only", "-P", *arguments).splitlines()
    return {line.split()[0] for line in lines if line and not line.endswith(":")}


def declared_functions(prefix):
    headers = "".join(path.read_text() for path in (prefix / "include/megaweave").iterdir())
    return set(re.findall(r"(?m)^MW_API [^(;]*?(\w+)\(", headers))


def test_the_exports_are_what_the_headers_declare(prefix, libraries):
    exported = defined_symbols("-D", libraries / "libmegaweave.so")
    assert exported == declared_functions(prefix)
    assert all(name.startswith("mw_") for name in exported)


def test_the_static_library_keeps_to_its_prefix(libraries):
    names = defined_symbols(libraries / "libmegaweave.a")
    assert "mw_version" in names
    assert {name for name in names if not name.startswith("mw_")} == set()


def test_one_header_gives_cxx_every_function(prefix, libraries, tmp_path):
    require("c++")
    addresses = ", ".join(f"(void *){name}" for name in declared_functions(prefix))
    source = f"#include <megaweave/megaweave.h>\nvoid *all[] = {{{addresses}}};\nint main() {{}}"
    flags = ("-I", prefix / "include", "-L", libraries, "-lmegaweave")
    run("c++", "-xc++", "-", *flags, "-o", tmp_path / "program", input=source)


def test_the_library_needs_only_libc(libraries):
    names = {name.split(".")[0] for name in needed(libraries / "libmegaweave.so")}
    assert "libc" in names
    assert {n for n in names if not n.startswith("ld-")} <= {"libc", "libm", "libpthread", "libdl"}
