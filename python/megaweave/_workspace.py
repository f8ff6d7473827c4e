"""One workspace for each group of ranks, which all the modules on that group share."""

from __future__ import annotations

import ctypes
import itertools
import threading
import weakref
from typing import TYPE_CHECKING, Any, TypeAlias

import torch.distributed as dist

from megaweave import _abi, _cancel, _loader
from megaweave._errors import Error
from megaweave._locks import Locked
from megaweave.shmem import Group

if TYPE_CHECKING:
    AnyGroup: TypeAlias = dist.ProcessGroup | Group | None


def _close(handle: ctypes.c_void_p, own_group: Group | None, gpus: dict[int, Workspace]) -> None:
    """Waits for a call under way. Later ones fail, and never reach the group."""
    for workspace in list(gpus.values()):
        workspace.close()
    _loader.check(_loader.library().mw_workspace_close(handle))
    if own_group is not None:
        own_group.close()


def _destroy(handle: ctypes.c_void_p, own_group: Group | None, gpus: dict[int, Workspace]) -> None:
    try:
        _close(handle, own_group, gpus)
    finally:
        _loader.library().mw_workspace_destroy(handle)


class Workspace:
    """An mw_workspace. It closes `group` with itself if it `owns` it, and its `gpus` before."""

    def __init__(self, group: Group | int | None, owns: bool, device: int | None = None) -> None:
        self.handle = ctypes.c_void_p()
        self.is_open = True
        self._lock = threading.Lock()
        self._is_plain = group is None and device is None
        self.gpus: dict[int, Workspace] = {}
        self.group = group if isinstance(group, Group) else None
        self._group = group.handle if isinstance(group, Group) else group
        library, address = _loader.library(), ctypes.c_void_p(self._group)
        place = ctypes.byref(self.handle)
        if device is None:
            _loader.check(library.mw_workspace_create(address, place))
        else:
            _loader.check(library.mw_workspace_create_cuda(address, device, place))
        self._own_group = group if owns and isinstance(group, Group) else None
        # Any thread that holds this object may use the handle, and at exit a daemon thread may.
        weakref.finalize(self, _destroy, self.handle, self._own_group, self.gpus).atexit = False

    def on(self, device: int) -> Workspace:
        """The workspace of the same ranks on a GPU."""
        with self._lock:
            if device not in self.gpus:
                if not self.is_open:
                    raise Error("the workspace has been reset during the call")
                self.gpus[device] = Workspace(self._group, owns=False, device=device)
            return self.gpus[device]

    def check(self) -> None:
        """Waits for the launches on its GPUs, and raises the first failure among them."""
        cancel = ctypes.byref(_abi.Cancel(_cancel.HOOK))
        for workspace in list(self.gpus.values()):
            _loader.check(_loader.library().mw_workspace_check(workspace.handle, cancel))

    def close(self) -> None:
        with self._lock:
            self.is_open = False
        if not self._is_plain:
            _close(self.handle, self._own_group, self.gpus)
            return
        # Another thread may be about to call it, so it ends only with its last reference.
        _loader.check(_loader.library().mw_workspace_trim(self.handle))
        for workspace in list(self.gpus.values()):
            workspace.close()

    def refuse(self, reason: str) -> None:
        text = _abi.encode(reason)
        _loader.check(_loader.library().mw_workspace_refuse(self.handle, text))

    def stats(self) -> dict[str, int]:
        ours = _abi.WorkspaceStats()
        _loader.check(_loader.library().mw_workspace_query(self.handle, ctypes.byref(ours)))
        others = [workspace.stats() for workspace in list(self.gpus.values())]
        return {
            name: getattr(ours, name) + sum(other[name] for other in others)
            for name, _ in ours._fields_[1:]
        }


class _Shared(Locked):
    """What belongs to a group. It must not refer to the group, whose end is its own."""

    def __init__(self) -> None:
        super().__init__()
        self.workspace: Workspace | None = None
        self.layers = itertools.count()


_ALONE = _Shared()
_BY_GROUP: weakref.WeakKeyDictionary[Any, _Shared] = weakref.WeakKeyDictionary()


def _is_torch_group(group: object) -> bool:
    return dist.is_available() and isinstance(group, dist.ProcessGroup)


class Placement:
    """A module's place among the ranks. Copies share it, and a pickle keeps its rank and size."""

    def __init__(self, group: AnyGroup) -> None:
        self.group = group
        if group is None:
            self.rank, self.size = 0, 1
        elif isinstance(group, Group):
            self.rank, self.size = group.rank, group.size
        elif _is_torch_group(group):
            self.rank, self.size = group.rank(), group.size()
        else:
            raise TypeError(
                "ep_group must be None, a torch.distributed group that this rank belongs to, or a "
                f"megaweave.shmem.Group, not {type(group).__name__}"
            )
        self._shared = _ALONE if self.size == 1 else _BY_GROUP.setdefault(group, _Shared())

    def __deepcopy__(self, memo: object) -> Placement:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        is_world = _is_torch_group(self.group) and self.group is dist.group.WORLD
        return _restore, (self.rank, self.size, is_world)

    def share(self, count: int) -> range:
        """This rank's, of so many experts."""
        return range(self.rank * count // self.size, (self.rank + 1) * count // self.size)

    def next_layer(self) -> int:
        return next(self._shared.layers)

    def workspace(self) -> Workspace:
        """Collective the first time, when it connects the ranks."""
        if self.size > 1 and self.group is None:
            raise Error(
                f"this module was pickled as rank {self.rank} of a group of {self.size}, which a "
                "pickle cannot hold; assign that group to its ep_group"
            )
        shared = self._shared
        if shared.workspace is not None:
            return shared.workspace
        with shared._lock:
            if shared.workspace is None:
                if self.group is None or self.size == 1:
                    shared.workspace = Workspace(None, owns=False)
                elif isinstance(self.group, Group):
                    shared.workspace = Workspace(self.group, owns=False)
                else:
                    shared.workspace = Workspace(Group.from_torch(self.group), owns=True)
            return shared.workspace

    def reset(self) -> None:
        with self._shared._lock:
            workspace, self._shared.workspace = self._shared.workspace, None
        if workspace is not None:
            workspace.close()


def _restore(rank: int, size: int, is_world: bool) -> Placement:
    if is_world and dist.is_initialized():
        world = Placement(dist.group.WORLD)
        if (world.rank, world.size) == (rank, size):
            return world
    placement = Placement(None)
    placement.rank, placement.size = rank, size
    return placement
