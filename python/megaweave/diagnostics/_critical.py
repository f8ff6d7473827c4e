"""The critical path of a launch: back from its last task, through whatever each waited for last."""

from __future__ import annotations

from dataclasses import dataclass

from megaweave.diagnostics._trace import Launch, Task


@dataclass
class Link:
    launch: Launch
    task: Task
    end: float  # Of the task, or of its put that the path goes on with.
    waited: float = 0  # Since the link before it ended.
    awaited: int | None = None  # The rank that it waited for, if it was not just for a worker.


def _before(link: Link) -> Link | None:
    launch, number, after = link.launch, link.task.number, link.task.after
    for _ in range(len(launch.landings) + 1):
        waits = [w for w in launch.landings if w.number == number and w.end > w.begin]
        puts = [(put, launch.peers[w.peer]) for w in waits if (put := launch.cause_of(w))]
        if puts:
            put, sender = max(puts, key=lambda each: each[0].begin)
            for task in sender.tasks:
                if (task.number, task.tile) == (put.number, put.tile):
                    link.awaited = sender.rank
                    return Link(sender, task, min(put.end, link.task.begin))
        elif waits:
            link.awaited = waits[0].peer
        if tasks := [task for task in launch.tasks if task.number == after]:
            last = max(tasks, key=lambda task: task.end)
            return Link(launch, last, last.end)
        landing = next((w for w in launch.landings if w.number == after), None)
        if not landing:
            break
        number, after = after, landing.after
    return None


def path(launch: Launch) -> list[Link]:
    """It crosses to the other ranks that the trace holds."""
    ends = [Link(peer, task, task.end) for peer in launch.peers.values() for task in peer.tasks]
    link = max(ends, key=lambda each: each.end, default=None)
    links: dict[Task, Link] = {}
    while link and link.task not in links:
        links[link.task] = link
        before = _before(link)
        link.waited = max(0, link.task.begin - (before.end if before else link.launch.begin))
        link = before
    return list(reversed(links.values()))
