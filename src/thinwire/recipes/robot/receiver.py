"""Move episodes from the store to the replay buffer, each exactly once, and set bad ones aside."""

import hashlib
import itertools
import json
import zlib
from collections.abc import Iterable
from pathlib import Path

from thinwire.console import say
from thinwire.recipes.files import writing_in
from thinwire.recipes.robot.episodes import MAX_BYTES, Episode, EpisodeName, read_episode
from thinwire.recipes.robot.packets import Malformed
from thinwire.recipes.robot.replay import Replay
from thinwire.recipes.robot.stores.store import Store

SET_ASIDE = "set-aside"
FORMAT = 1

_MOST_KEPT, _MOST_SHOWN = 100, 10


class Receiver:
    def __init__(
        self, store: Store, replay: Replay, folder: Path, machine: int, machines: int
    ) -> None:
        self._store, self._replay, self._folder = store, replay, folder / SET_ASIDE
        self._machine, self._machines, self._refused = machine, machines, 0

    def take(self, wanted: float, arrived: list[Episode]) -> None:
        """Add this machine's episodes to the buffer and to `arrived`, up to `wanted` transitions.

        They leave the store only once they are on the disk here.
        """
        store, replay, index = self._store, self._replay, self._replay.index
        good, done, size = dict[EpisodeName, Episode](), [], 0
        for text in _round_robin(filter(self._is_ours, store.waiting())):
            name = EpisodeName.parse(text)
            if wanted <= 0 or size > MAX_BYTES:
                break
            if not (name and replay.has(name)) and (packet := store.episode(text)) is not None:
                try:
                    if not name:
                        raise Malformed("its name is not one that a sampler gives")
                    if episode := read_episode(packet, index.run, index.spaces):
                        good[name] = episode
                        wanted, size = wanted - len(episode), size + len(packet)
                except Malformed as reason:
                    with writing_in(self._folder):
                        self._set_aside(text, packet, str(reason))
            done.append(text)
        if good:
            replay.add(good)
            arrived += good.values()
        store.remove(done)

    def _is_ours(self, text: str) -> bool:
        return zlib.crc32(text.encode(errors="replace")) % self._machines == self._machine

    def _set_aside(self, name: str, packet: bytes, reason: str) -> None:
        self._folder.mkdir(exist_ok=True)
        file = self._folder / f"{hashlib.sha256(packet).hexdigest()[:16]}.bin"
        if is_kept := len(list(self._folder.iterdir())) <= _MOST_KEPT:
            file.write_bytes(packet)
        entry = {"format": FORMAT, "name": name[:200], "reason": reason}
        with (reasons := self._folder / "reasons.jsonl").open("a", encoding="utf-8") as lines:
            print(json.dumps(entry | {"file": file.name if is_kept else None}), file=lines)
        self._refused += 1
        if self._refused <= _MOST_SHOWN or self._refused % 1000 == 0:
            news = f"episode {name[:40]} is set aside ({self._refused:,} so far): {reason}"
            say(f"{news}. See {reasons}", "warning")


def _round_robin(names: Iterable[str]) -> list[str]:
    """Each sampler's in order, and no sampler's ahead of the others'."""
    queues: dict[str, list[str]] = {}
    for text in sorted(names, key=lambda text: (len(text), text)):
        queues.setdefault(text.partition("-")[0], []).append(text)
    turns = itertools.zip_longest(*sorted(queues.values(), key=len, reverse=True))
    return [text for turn in turns for text in turn if text is not None]
