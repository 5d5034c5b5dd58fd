"""Anchors, windows and matching."""

import json
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support.commands import run, script
from thinwire.recipes.caption import anchors, proposals
from thinwire.recipes.caption.inference import _answers_for

SPANS = anchors.anchor_spans((1, 3, 8, 13), 16, 5)
RULE = anchors.Rule(window=16, stride=8, positive=0.7, negative=0.3)


def overlap(a, b):
    return max(min(a[1], b[1]) - max(a[0], b[0]), 0) / (max(a[1], b[1]) - min(a[0], b[0]))


@st.composite
def videos(draw):
    rows = draw(st.integers(1, 60))
    starts = draw(st.lists(st.integers(0, rows - 1), max_size=4))
    return rows, [(start, draw(st.integers(start + 1, rows))) for start in starts]


def test_the_published_anchors():
    spans = anchors.anchor_spans(anchors.PUBLISHED_KERNELS["anet"], 480, 50)
    assert len(spans) == 6338
    assert spans[spans[:, 1] - spans[:, 0] == 251][:2].tolist() == [[0, 251], [6, 257]]


@given(videos())
def test_matching_is_that_of_plain_loops(video):
    rows, segments = video
    match = anchors.match_anchors(video, SPANS, RULE)
    places = {
        (window, number): (start + first, start + last)
        for window, start in enumerate(match["starts"])
        for number, (first, last) in enumerate(SPANS)
        if last <= rows
    }
    positives = set()
    for event, segment in enumerate(segments):
        overlaps = {place: overlap(segment, span) for place, span in places.items()}
        bar = min(max(overlaps.values()), 0.7)
        positives |= {(event, *place) for place, each in overlaps.items() if each >= bar}
    negatives = {p for p, span in places.items() if all(overlap(s, span) < 0.3 for s in segments)}
    negatives -= {each[1:] for each in positives}
    assert set(map(tuple, match["positives"].tolist())) == positives
    assert set(map(tuple, np.argwhere(np.unpackbits(match["negatives"], axis=1)))) == negatives
    assert set(match["positives"][:, 0]) == set(range(len(segments)))


@given(st.integers(1, 200), st.integers(1, 16))
def test_windows_cover_a_video_and_each_row_has_one_that_answers_for_it(rows, stride):
    starts = np.array(anchors.window_starts(rows, 16, stride))
    single = anchors.anchor_spans((1,), 16, 50)
    owned = (starts[:, None] + single[:, 0])[_answers_for(single, starts)]
    assert sorted(owned) == list(range(max(rows, 16)))


def test_offsets_lead_back_to_their_segment():
    spans, segments = torch.tensor([[2.0, 9], [0, 1]]), torch.tensor([[3.5, 8], [0.25, 2]])
    offsets = proposals.offsets_to(segments, spans)
    torch.testing.assert_close(proposals.shifted(spans, offsets), segments)
    assert proposals.window_of(torch.tensor([[1.5, 3], [9, 9.5]]), 5).tolist() == [
        [0, 1, 1, 0, 0],
        [0, 0, 0, 0, 1],
    ]


@pytest.mark.usefixtures("workdir")
def test_any_start_method_or_worker_count_gives_the_same_matches():
    source = """
        import json, multiprocessing, pathlib
        from thinwire.recipes.caption import anchors

        if __name__ == "__main__":
            videos = [(40 + n, [(n, 9.5 + n), (20, 33)]) for n in range(9)]
            spans, rule = anchors.anchor_spans((3, 8, 13), 16, 5), anchors.Rule(16, 8, 0.7, 0.3)
            for method, workers in [("fork", 0), ("fork", 3), ("spawn", 2), ("forkserver", 1)]:
                multiprocessing.set_start_method(method, force=True)
                cache = pathlib.Path(f"{method}-{workers}")
                matches = anchors.match_all(videos, spans, rule, cache, workers)
                print(json.dumps([{k: v.tolist() for k, v in each.items()} for each in matches]))
    """
    first, *others = run(sys.executable, script(source)).stdout.splitlines()
    assert others == [first] * 3
    assert all(each["positives"] for each in json.loads(first))
