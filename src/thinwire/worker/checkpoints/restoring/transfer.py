"""Bring each machine the files that its ranks need, since ranks may have moved between machines."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from thinwire.basics import files
from thinwire.comm import membership
from thinwire.worker.checkpoints.directory import PARTIAL, CheckpointDirectory, Entry
from thinwire.worker.checkpoints.manifest import SHARED, rank_file
from thinwire.worker.checkpoints.restoring.choosing import Candidate

_CHUNK = 1 << 24


def transfer_files(directory: CheckpointDirectory, chosen: Candidate) -> Entry:
    """Return where this rank finds them."""
    manifest, rank = chosen.manifest, directory.members.rank
    entry = chosen.entries.get(directory.leader, Entry(manifest.step, PARTIAL))
    is_new = directory.is_leader and rank not in chosen.entries
    copies = [
        (name, chosen.holders[name][0], leader)
        for leader in sorted(set(directory.leaders))
        for name in _needed(directory, chosen, leader)
        if leader not in chosen.holders[name]
    ]
    if not copies:
        return entry
    doing = f"receive step {manifest.step} from another machine"
    directory.on_all(lambda: directory.begin(manifest.step) if is_new else None, doing)

    def exchange() -> None:
        failures = []
        for name, sender, receiver in copies:
            path, size = directory.path(entry) / name, manifest.files[name]["bytes"]
            if rank == sender:
                _send(path, size, receiver)
            elif rank == receiver:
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
            here = _needed(directory, chosen, rank)
            dataclasses.replace(manifest, here=here).write(directory.path(entry))

    directory.on_all(exchange, doing)
    return entry


def _needed(directory: CheckpointDirectory, chosen: Candidate, leader: int) -> list[str]:
    if chosen.manifest.ranks != directory.members.size or chosen.lost:
        return sorted(chosen.holders)
    ranks = (rank for rank, each in enumerate(directory.leaders) if each == leader)
    return [SHARED, *map(rank_file, ranks)]


def _send(path: Path, size: int, receiver: int) -> None:
    group = membership.current().cpu_group()
    with path.open("rb") as file:
        for start in range(0, size, _CHUNK):
            file.readinto(chunk := bytearray(min(_CHUNK, size - start)))
            dist.send(torch.frombuffer(chunk, dtype=torch.uint8), receiver, group)


def _receive(size: int, sender: int) -> Iterator[bytearray]:
    group = membership.current().cpu_group()
    for start in range(0, size, _CHUNK):
        chunk = bytearray(min(_CHUNK, size - start))
        dist.recv(torch.frombuffer(chunk, dtype=torch.uint8), sender, group)
        yield chunk


def _write(path: Path, chunks: Iterator[bytearray]) -> None:
    with files.replacing(path) as partial:
        with partial.open("wb") as file:
            file.writelines(chunks)
        files.flush(partial)
