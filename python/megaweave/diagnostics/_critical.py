"""The critical path of a launch: back from its last task, through whatever each waited for last."""

from __future__ import annotations

from dataclasses import dataclass

from megaweave.diagnostics._trace import Launch, Task


@dataclass
class Link:
    launch: Launch
    task: Task
    end: float  # Of the task, or of its put that the path goes on with.
    landed: float | None = None  # When what it awaited of other ranks was seen to be there.
    # The time since the link before it ended, by what it waited for.
    for_data: float = 0
    for_worker: float = 0


def _before(link: Link) -> Link | None:
    launch, number, after = link.launch, link.task.number, link.task.after
    for _ in range(len(launch.landings) + 1):
        waits = [w for w in launch.landings if w.number == number and w.end > w.begin]
        if waits and link.landed is None:
            link.landed = waits[0].end
        puts = [(put, launch.peers[w.peer]) for w in waits if (put := launch.cause_of(w))]
        if puts:
            put, sender = max(puts, key=lambda each: each[0].begin)
            for task in sender.tasks:
                if (task.number, task.tile) == (put.number, put.tile):
                    return Link(sender, task, min(put.end, link.task.begin))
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
        since = before.end if before else link.launch.begin
        ready = since if link.landed is None else max(since, link.landed)
        link.for_data, link.for_worker = ready - since, max(0, link.task.begin - ready)
        link = before
    return list(reversed(links.values()))
