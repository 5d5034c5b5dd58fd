"""The state of torch's elastic rendezvous, which has only private names, as JSON."""

import json
from datetime import datetime
from typing import Any

from torch.distributed.elastic.rendezvous.dynamic_rendezvous import _NodeDesc, _RendezvousState

_FORMAT = 1


def state_to_json(state: _RendezvousState) -> bytes:
    def row(node: _NodeDesc, *more: object) -> list[object]:
        return [node.addr, node.pid, node.local_id, *more]

    data = {
        "format": _FORMAT,
        "round": state.round,
        "complete": state.complete,
        "deadline": state.deadline and state.deadline.isoformat(),
        "closed": state.closed,
        "participants": [row(*each) for each in state.participants.items()],
        "wait_list": [row(node) for node in state.wait_list],
        "redundancy_list": [row(node) for node in state.redundancy_list],
        "heartbeats": [row(node, at.isoformat()) for node, at in state.last_heartbeats.items()],
    }
    return json.dumps(data).encode()


def state_from_json(text: bytes) -> _RendezvousState:
    def node(row: list[Any]) -> _NodeDesc:
        return _NodeDesc(str(row[0]), int(row[1]), int(row[2]))

    data, state = json.loads(text), _RendezvousState()
    if data["format"] != _FORMAT:
        raise ValueError(f"it has format {data['format']!r}, not {_FORMAT}")
    state.round, state.complete, state.closed = data["round"], data["complete"], data["closed"]
    state.deadline = data["deadline"] and datetime.fromisoformat(data["deadline"])
    state.participants = {node(row): int(row[3]) for row in data["participants"]}
    state.wait_list = set(map(node, data["wait_list"]))
    state.redundancy_list = set(map(node, data["redundancy_list"]))
    state.last_heartbeats = {
        node(row): datetime.fromisoformat(row[3]) for row in data["heartbeats"]
    }
    return state
