"""Bring each machine the files that its ranks need, since ranks may have moved between machines."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from thinwire.basics import files
from thinwire.comm import membership
from thinwire.worker.checkpoints.choosing import Candidate
from thinwire.worker.checkpoints.directory import PARTIAL, CheckpointDirectory, Entry
from thinwire.worker.checkpoints.manifest import SHARED, rank_file

_CHUNK = 1 << 24


def gather_files(directory: CheckpointDirectory, chosen: Candidate) -> Entry:
    """Return where this rank finds them."""
    manifest = chosen.manifest
    entry = chosen.entries.get(directory.keepers[directory.rank], Entry(manifest.step, PARTIAL))
    is_new = directory.is_keeper and directory.rank not in chosen.entries
    copies = [
        (name, chosen.holders[name][0], keeper)
        for keeper in sorted(set(directory.keepers))
        for name in _needed(directory, chosen, keeper)
        if keeper not in chosen.holders[name]
    ]
    if not copies:
        return entry
    doing = f"receive step {manifest.step} from another machine"
    directory.on_all(lambda: directory.begin(manifest.step) if is_new else None, doing)

    def exchange() -> None:
        failures = []
        for name, sender, receiver in copies:
            path, size = directory.path(entry) / name, manifest.files[name]["bytes"]
            if directory.rank == sender:
                _send(path, size, receiver)
            elif directory.rank == receiver:
                chunks = _receive(size, sender)
                try:
                    _write(path, chunks)
                except OSError as error:
                    failures.append(error)
                for _ in chunks:  # The sender must not be left waiting.
                    pass
        if failures:
            raise failures[0]
        if is_new:
            here = _needed(directory, chosen, directory.rank)
            dataclasses.replace(manifest, here=here).write(directory.path(entry))

    directory.on_all(exchange, doing)
    return entry


def _needed(directory: CheckpointDirectory, chosen: Candidate, keeper: int) -> list[str]:
    if chosen.manifest.ranks != directory.ranks or chosen.lost:
        return sorted(chosen.holders)
    return [
        SHARED,
        *(rank_file(r) for r in range(directory.ranks) if directory.keepers[r] == keeper),
    ]


def _send(path: Path, size: int, receiver: int) -> None:
    with path.open("rb") as file:
        for start in range(0, size, _CHUNK):
            file.readinto(chunk := bytearray(min(_CHUNK, size - start)))
            dist.send(
                torch.frombuffer(chunk, dtype=torch.uint8),
                receiver,
                membership.current().cpu_group(),
            )


def _receive(size: int, sender: int) -> Iterator[bytearray]:
    for start in range(0, size, _CHUNK):
        chunk = bytearray(min(_CHUNK, size - start))
        dist.recv(
            torch.frombuffer(chunk, dtype=torch.uint8), sender, membership.current().cpu_group()
        )
        yield chunk


def _write(path: Path, chunks: Iterator[bytearray]) -> None:
    with files.replacing(path) as partial:
        with partial.open("wb") as file:
            file.writelines(chunks)
        files.flush(partial)
