"""A tensor that stands for what a native forward pass has saved.

Autograd keeps and drops it with the pass's other saved tensors, under checkpointing too, and the
native values go back to their pool when it is gone.
"""

import ctypes
import weakref

import torch

from megaweave import _loader

# Long enough for ctypes to allocate it apart, and so aligned as compiled code expects.
TICKET_LENGTH = 4


class _Ticket(ctypes.c_int64 * TICKET_LENGTH):  # type: ignore[misc]
    """The tensor's memory."""

    handle: ctypes.c_void_p
    owner: object

    def __del__(self) -> None:
        self.release(self.handle)


_by_address: weakref.WeakValueDictionary[int, _Ticket] = weakref.WeakValueDictionary()


def issue(handle: ctypes.c_void_p, owner: object, keep: object) -> torch.Tensor:
    """Takes over an mw_saved that `owner` made. Both that and `keep` live as long as the tensor."""
    ticket = _Ticket()
    ticket.handle = handle
    ticket.owner = owner
    ticket.keep = keep
    ticket.release = _loader.library().mw_saved_release
    _by_address[ctypes.addressof(ticket)] = ticket
    return torch.frombuffer(ticket, dtype=torch.int64)


def redeem(tensor: torch.Tensor, owner: object) -> ctypes.c_void_p | None:
    """The mw_saved, unless a hook has replaced the tensor by a copy or `owner` is a new one."""
    ticket = _by_address.get(tensor.data_ptr())
    return ticket.handle if ticket is not None and ticket.owner is owner else None
