"""The declarations of megaweave/shmem.h, and the calls that need no group."""

import ctypes
import functools
from ctypes import c_char_p, c_int, c_size_t, c_uint64, c_void_p

from megaweave import _loader

ID_BYTES = 60


_ARGUMENTS: dict[str, tuple[type, ...]] = {
    "id_create": (c_void_p,),
    "id_create_at": (c_char_p, c_void_p),
    "open": (c_char_p, c_int, c_int, c_void_p, c_void_p),
    "open_from_environment": (c_void_p, c_void_p),
    "leave": (c_void_p,),
    "close": (c_void_p,),
    "rank": (c_void_p,),
    "ranks": (c_void_p,),
    "transport": (c_void_p, c_int),
    "query": (c_void_p, c_void_p),
    "blocks": (c_void_p, c_void_p, c_size_t, c_void_p),
    "check": (c_void_p, c_int),
    "probe": (c_char_p, c_void_p, c_size_t),
    "alloc": (c_void_p, c_size_t, c_size_t, c_void_p),
    "free": (c_void_p, c_void_p),
    "barrier": (c_void_p,),
    "all_gather_as": (c_void_p, c_void_p, c_void_p, c_size_t, c_char_p),
    "refuse": (c_void_p, c_char_p),
    "pointer": (c_void_p, c_void_p, c_int, c_void_p),
    "put": (c_void_p, c_void_p, c_void_p, c_size_t, c_int),
    "put_signal": (c_void_p, c_void_p, c_void_p, c_size_t, c_void_p, c_uint64, c_int, c_int),
    "signal": (c_void_p, c_void_p, c_uint64, c_int, c_int),
    "get": (c_void_p, c_void_p, c_void_p, c_size_t, c_int),
    "wait": (c_void_p, c_void_p, c_int, c_uint64, c_int, c_void_p),
    "quiet": (c_void_p,),
}


@functools.cache
def library() -> ctypes.CDLL:
    """The native library, with its SHMEM functions declared."""
    native = _loader.library()
    for name, arguments in _ARGUMENTS.items():
        getattr(native, f"mw_shmem_{name}").argtypes = arguments
    native.mw_shmem_transport.restype = c_char_p
    return native


def make_id(address: str | None) -> bytes:
    """An id for ranks that reach this host at `address`, or with None for this host only."""
    room = ctypes.create_string_buffer(ID_BYTES)
    encoded = None if address is None else address.encode()
    _loader.check(library().mw_shmem_id_create_at(encoded, room))
    return room.raw


def unique_id(address: str | None = None) -> bytes:
    """Makes the id of a new group. Rank 0 calls this, and passes the secret result to the others.

    `address` is a name, a numeric address or a network interface at which they reach this host.
    Without one, the id is for this host only, unless MEGAWEAVE_ENDPOINT is set.
    """
    if address is not None:
        if not isinstance(address, str):
            raise TypeError(f"address must be a str, not {type(address).__name__}")
        return make_id(address)
    room = ctypes.create_string_buffer(ID_BYTES)
    _loader.check(library().mw_shmem_id_create(room))
    return room.raw


def transports() -> dict[str, str]:
    """For each transport, "available: " and what it is, or "unavailable: " and why.

    This loads the libraries that they need.
    """
    found = {}
    for name in ("local", "ucx", "vendor"):
        detail = ctypes.create_string_buffer(1024)
        failed = library().mw_shmem_probe(name.encode(), detail, len(detail))
        text = library().mw_last_error() if failed else detail.value
        found[name] = f"{'unavailable' if failed else 'available'}: {text.decode(errors='replace')}"
    return found
