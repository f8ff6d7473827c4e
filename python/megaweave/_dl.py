"""The part of the dynamic linker's interface that ctypes does not offer."""

import ctypes
import os

_RTLD_DI_LINKMAP = 2


class _LinkMap(ctypes.Structure):
    _fields_ = (("address", ctypes.c_void_p), ("name", ctypes.c_char_p))


class _SymbolInfo(ctypes.Structure):
    _fields_ = (("file", ctypes.c_char_p), ("others", ctypes.c_void_p * 3))


def open_local(name: str) -> ctypes.CDLL:
    """Loads a library without adding its symbols to the global scope. Raises OSError."""
    return ctypes.CDLL(name, mode=os.RTLD_NOW | os.RTLD_LOCAL)


def close(library: ctypes.CDLL) -> None:
    ctypes.CDLL(None).dlclose(ctypes.c_void_p(library._handle))


def loaded_from(name: str) -> str | None:
    """Where the library of this soname or path was loaded from, or None if it is not loaded."""
    try:
        library = ctypes.CDLL(name, mode=os.RTLD_LAZY | os.RTLD_NOLOAD)
    except OSError:
        return None
    entry = ctypes.POINTER(_LinkMap)()
    handle = ctypes.c_void_p(library._handle)
    ctypes.CDLL(None).dlinfo(handle, _RTLD_DI_LINKMAP, ctypes.byref(entry))
    path = os.fsdecode(entry.contents.name)
    close(library)
    return path


def address_of(symbol: str, name: str | None) -> int | None:
    """Looks in a loaded library and its dependencies, or without `name` in the global scope."""
    try:
        function = ctypes.CDLL(name, mode=os.RTLD_LAZY | os.RTLD_NOLOAD)[symbol]
    except (OSError, AttributeError):
        return None
    return ctypes.cast(function, ctypes.c_void_p).value


def library_at(address: int) -> str:
    """The path of the library that defines the symbol at `address`."""
    info = _SymbolInfo()
    ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), ctypes.byref(info))
    return os.fsdecode(info.file)
