"""Showing a compiled graph."""

import ctypes

from megaweave import _loader


def describe(image: ctypes.c_void_p, graphviz: bool) -> str:
    room = ctypes.c_size_t()
    write = _loader.library().mw_image_describe
    _loader.check(write(image, graphviz, None, room, ctypes.byref(room)))
    text = ctypes.create_string_buffer(room.value)
    _loader.check(write(image, graphviz, text, room, None))
    return text.value.decode(errors="replace")
