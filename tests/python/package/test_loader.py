"""The loader, on small stand-in libraries and on the real one."""

import codecs
import ctypes
import hashlib
import json
import os
import pickle
import platform
import re
import shutil
import sys
import textwrap
import uuid
from pathlib import Path

import pytest
from commands import run

import megaweave
from megaweave import _loader, _manifest

INTERFACE = _manifest.INTERFACE_VERSION


def library_source(version="1.2.3", interface=INTERFACE):
    return f"""
        const char *mw_version(void) {{ return "{version}"; }}
        int mw_interface_version(void) {{ return {interface}; }}
        const char *mw_last_error(void) {{ return ""; }}
    """


class Package:
    """A folder with a library that needs `second`, which needs `first`. None has a search path, so
    they load only in that order. Their sonames are this package's own."""

    def __init__(self, folder):
        self.folder = folder
        self.tag = uuid.uuid4().hex
        folder.mkdir()
        first = self.compile("first", "int first_of_all(void) { return 20; }")
        source = "int first_of_all(void); int second(void) { return first_of_all() + 1; }"
        second = self.compile("second", source, "first.so")
        self.variant = {"name": "cpu", "needs": [], "dependencies": [first, second]}
        self.set_library(library_source())
        self.manifest = {
            "format": 1,
            "version": "1.2.3",
            "interface_version": INTERFACE,
            "architecture": platform.machine(),
            "variants": [self.variant],
        }

    def compile(self, name, source, *links):
        soname = f"lib{name}-{self.tag}.so"
        command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{soname}", "-o", f"{name}.so"]
        run(*command, "-xc", "-", "-xnone", *links, input=source, cwd=self.folder)
        return {"path": f"{name}.so", "soname": soname, "sha256": self.checksum(f"{name}.so")}

    def checksum(self, name):
        return hashlib.sha256((self.folder / name).read_bytes()).hexdigest()

    def set_library(self, source):
        source += "int second(void); int answer(void) { return 2 * second(); }"
        self.variant["library"] = self.compile("main", source, "second.so")

    def write(self):
        (self.folder / "manifest.json").write_text(json.dumps(self.manifest))

    def load(self):
        self.write()
        return _loader.load(self.folder)

    def mapped(self):
        return {
            Path(line).name
            for line in Path("/proc/self/maps").read_text().splitlines()
            if f"{self.folder}/" in line
        }

    def refusal(self, code, file, write=True):
        """The error of a load that must fail, and must leave nothing loaded."""
        if write:
            self.write()
        with pytest.raises(megaweave.NativeComponentUnavailableError) as caught:
            _loader.load(self.folder)
        error = caught.value
        assert (error.code, error.path) == (code, os.path.realpath(self.folder / file))
        assert error.remedy
        for part in (code, error.path, error.remedy, error.expected, error.found):
            assert part is None or part in str(error)
        assert not self.mapped()
        return error


@pytest.fixture
def package(tmp_path):
    return Package(tmp_path / "my päckage")


def run_python(script, **environment):
    return run(sys.executable, "-W", "ignore", "-c", textwrap.dedent(script), **environment)


def test_dependencies_load_in_order_and_stay_local(package):
    native = package.load()
    assert native.library.answer() == 42
    assert not native.reused
    assert package.mapped() == {"first.so", "second.so", "main.so"}
    assert not hasattr(ctypes.CDLL(None), "first_of_all")


def test_dependencies_in_the_wrong_order(package):
    package.variant["dependencies"].reverse()
    assert "libfirst" in str(package.refusal("load_failed", "second.so"))


def test_a_copy_from_the_same_path_is_reused(package, tmp_path):
    (tmp_path / "link").symlink_to(package.folder)
    earlier = [ctypes.CDLL(f"{tmp_path}/link/{name}.so") for name in ("first", "second", "main")]
    native = package.load()
    assert native.reused
    assert native.library._handle == earlier[-1]._handle


def test_a_copy_of_a_dependency_from_another_path(package, tmp_path):
    other = shutil.copy(package.folder / "first.so", tmp_path / "renamed.so")
    ctypes.CDLL(str(other))
    assert package.refusal("other_copy", "first.so").found == str(other)


def test_the_first_variant_whose_needs_are_met_is_chosen(package):
    fancy = {**package.variant, "name": "fancy", "needs": ["libm.so.6", "libabsent.so.1"]}
    package.manifest["variants"] = [fancy, package.variant, {**package.variant, "name": "last"}]
    native = package.load()
    assert native.variant.name == "cpu"
    [reason] = native.passed_over
    assert reason.startswith("fancy needs libabsent.so.1")


@pytest.mark.parametrize(("value", "chosen"), [("", "cpu"), ("0", "cpu"), ("1", "fancy")])
def test_a_variant_with_a_switch_waits_for_it(package, monkeypatch, value, chosen):
    monkeypatch.setenv("FANCY", value)
    package.manifest["variants"].insert(0, {**package.variant, "name": "fancy", "switch": "FANCY"})
    native = package.load()
    assert native.variant.name == chosen
    assert ("fancy needs FANCY=1" in "".join(native.passed_over)) == (chosen == "cpu")


def test_no_variant_suits(package):
    package.variant["needs"] = ["libabsent.so.1"]
    assert "libabsent.so.1" in str(package.refusal("no_variant", "manifest.json"))


def test_no_manifest(package):
    package.refusal("manifest_missing", "manifest.json", write=False)


def test_a_manifest_that_is_not_json_or_lacks_something(package):
    whole = json.dumps(package.manifest).encode()
    keys = re.findall(rb'"\w+":', whole)
    texts = [b"", b"\xff\xfe\xfd", b"[]", b"null", b"[" * 100000, whole[:-9]]
    texts += [whole.replace(key, b'"other":', 1) for key in keys]
    texts += [whole.replace(b"main.so", rb"main\u0000.so")]
    texts += [whole.replace(b'"needs": []', b'"needs": [%s]' % n) for n in (b"3", b'"/lib/a.so"')]
    texts += [json.dumps({**package.manifest, "variants": v}).encode() for v in ([], [1], "cpu")]
    for text in texts:
        (package.folder / "manifest.json").write_bytes(text)
        package.refusal("manifest_invalid", "manifest.json", write=False)


def test_a_manifest_saved_by_another_editor(package):
    text = json.dumps(package.manifest, indent="\t").replace("\n", "\r\n")
    (package.folder / "manifest.json").write_bytes(codecs.BOM_UTF8 + text.encode())
    assert _loader.load(package.folder).library.answer() == 42


def test_a_later_format(package):
    package.manifest = {"format": 2}
    error = package.refusal("manifest_format", "manifest.json")
    assert (error.expected, error.found) == ("1", "2")


def test_a_manifest_of_another_interface(package):
    package.manifest["interface_version"] = 99
    error = package.refusal("version_mismatch", "manifest.json")
    assert (error.expected, error.found) == (str(INTERFACE), "99")


@pytest.mark.parametrize(("version", "interface"), [("1.2.4", INTERFACE), ("1.2.3", 99)])
def test_a_library_of_another_version_is_unloaded_again(package, version, interface):
    package.set_library(library_source(version, interface))
    error = package.refusal("version_mismatch", "main.so")
    assert error.expected == f"1.2.3 with interface {INTERFACE}"
    assert error.found == f"{version} with interface {interface}"
    package.set_library(library_source())
    assert package.load().library.answer() == 42


def test_another_architecture(package):
    package.manifest["architecture"] = "vax"
    error = package.refusal("architecture_mismatch", "manifest.json")
    assert (error.expected, error.found) == (platform.machine(), "vax")


@pytest.mark.parametrize("file", ["second.so", "main.so"])
def test_a_truncated_and_then_missing_file(package, file):
    os.truncate(package.folder / file, 2000)
    assert package.refusal("file_damaged", file).found == package.checksum(file)
    (package.folder / file).unlink()
    package.refusal("file_missing", file)


def test_a_file_that_may_not_be_read(package, monkeypatch):
    # Root may read anything, so a mode would not do.
    def read_bytes(path, real=Path.read_bytes):
        if path.name == "main.so":
            raise PermissionError
        return real(path)

    monkeypatch.setattr(Path, "read_bytes", read_bytes)
    package.refusal("file_unreadable", "main.so")


@pytest.mark.parametrize("source", ["", "extern int absent; int *p = &absent;" + library_source()])
def test_a_library_that_lacks_a_symbol(package, source):
    package.set_library(source)
    assert "undefined symbol" in str(package.refusal("load_failed", "main.so"))


def test_no_path_may_leave_the_package(package):
    outside = Path(f"{package.folder} too", "main.so")
    outside.parent.mkdir()
    shutil.copy(package.folder / "main.so", outside)
    (package.folder / "link.so").symlink_to(outside)
    for entry in (package.variant["library"], package.variant["dependencies"][0]):
        for path in (str(outside), os.path.relpath(outside, package.folder), "link.so"):
            inside, entry["path"] = entry["path"], path
            package.refusal("path_outside_package", outside)
            entry["path"] = inside


def test_a_package_whose_files_all_link_into_a_store(package, tmp_path):
    package.write()
    shutil.copytree(package.folder, tmp_path / "links", copy_function=os.symlink)
    assert _loader.load(tmp_path / "links").library.answer() == 42


def test_a_failure_is_not_kept(package, monkeypatch):
    monkeypatch.setattr(_loader, "_native", None)
    monkeypatch.setattr(_loader, "_folder", lambda: package.folder)
    with pytest.raises(megaweave.Error, match="manifest_missing"):
        _loader.library()
    package.write()
    assert _loader.library().answer() == 42


def test_errors_survive_pickling(package):
    package.manifest["interface_version"] = 99
    for error in (package.refusal("version_mismatch", "manifest.json"), megaweave.Error("no", 6)):
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))


def test_import_loads_neither_torch_nor_the_library():
    script = """
        import sys, megaweave
        megaweave.Error, dir(megaweave)
        print("torch" in sys.modules, "libmegaweave" in open("/proc/self/maps").read())
    """
    assert run_python(script) == "False False"


def test_a_module_without_torch_says_what_to_install():
    script = """
        import sys, megaweave
        sys.modules["torch"] = None
        try:
            from megaweave import MegaMoeExperts
        except ImportError as error:
            print(error)
    """
    assert "[torch]" in run_python(script)


def test_threads_load_the_library_once():
    script = """
        import time
        from concurrent.futures import ThreadPoolExecutor
        from megaweave import _loader

        loads = []
        def slow_load(folder, load=_loader.load):
            loads.append(folder)
            time.sleep(0.1)
            return load(folder)
        _loader.load = slow_load
        with ThreadPoolExecutor(8) as pool:
            libraries = set(pool.map(lambda _: _loader.library(), range(8)))
        print(len(loads), len(libraries), hasattr(_loader.ctypes.CDLL(None), "mw_version"))
    """
    assert run_python(script) == "1 1 False"


def test_a_child_forked_while_another_thread_loads_can_load():
    script = """
        import os, signal
        from megaweave import _loader

        _loader._loading._lock.acquire()
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(_loader.library().mw_interface_version())
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_python(script) == str(INTERFACE)


def test_a_preloaded_copy_of_the_real_library(tmp_path):
    own = _loader.native().variant.library.path
    other = shutil.copy(own, tmp_path / "libmegaweave.so")
    script = """
        from megaweave import NativeComponentUnavailableError, _loader
        try:
            print("reused", _loader.native().reused)
        except NativeComponentUnavailableError as error:
            print(error.code, error.found)
    """
    assert run_python(script, LD_PRELOAD=other) == f"other_copy {other}"
    other.unlink()
    other.symlink_to(own)
    assert run_python(script, LD_PRELOAD=other) == "reused True"


def test_statuses_become_exceptions():
    fail = _loader.library().mw_fail
    _loader.check(0)
    with pytest.raises(ValueError, match="^a bad \ufffd value$"):
        _loader.check(fail(1, b"%s", b"a bad \xff value"))
    for status in (2, 6, 9):
        with pytest.raises(megaweave.Error, match="^100% of rank 3$") as caught:
            _loader.check(fail(status, b"%s", b"100% of rank 3"))
        assert caught.value.status == status
