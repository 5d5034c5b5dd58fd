"""The model."""

import dataclasses

import pytest
import torch

from thinwire.recipes.caption import proposals
from thinwire.recipes.caption.anchors import PUBLISHED_KERNELS
from thinwire.recipes.caption.model import Example, MaskedTransformer
from thinwire.recipes.caption.shape import Shape
from thinwire.recipes.caption.vocabulary import END, PAD, START, UNKNOWN, Vocabulary, words_of

SHAPE = Shape(
    d_model=16, d_hidden=16, n_heads=2, slide_window_size=12, kernel_list=(3, 7), streams=(5, 3)
)


def build(mask="binary"):
    torch.manual_seed(0)
    return MaskedTransformer(dataclasses.replace(SHAPE, mask=mask, max_sentence_len=7), 11)


def batch(negatives=(0, 9)):
    return Example(
        torch.randn(4, 12, 8, generator=torch.Generator().manual_seed(0)),
        torch.tensor([[2.0, 9]] * 4),
        torch.tensor([[12, 11], [11, 12], [13, 12], [12, 13]]),
        torch.tensor([negatives] * 4),
        torch.tensor([[START, 4, 5, 6, 7, END, PAD]] * 4),
    )


def test_the_default_has_the_papers_sizes():
    shape = Shape(kernel_list=PUBLISHED_KERNELS["yc2"], streams=(2048, 1024), mask="gated")
    with torch.device("meta"):
        model = MaskedTransformer(shape, 1000)
        embedded, outputs = model.propose(torch.zeros(2, 480, 3072))
    assert embedded.shape == (2, 480, 1024)
    assert outputs.shape == (2, len(model.anchors), 3)
    assert model.masker.network[0].in_features == 1024 + 480
    assert [layer.feed_forward.widen.out_features for layer in model.decoder.layers] == [2048] * 2


@pytest.mark.parametrize("mask", ["binary", "learned", "gated"])
def test_every_weight_has_a_gradient_and_only_a_learned_mask_has_a_loss(mask):
    losses = (model := build(mask))(batch())
    losses.sum().backward()
    assert [bool(each > 0) for each in losses] == [True, True, True, mask != "binary"]
    assert all(weight.grad.abs().sum() > 0 for weight in model.parameters())


@pytest.mark.parametrize(
    ("mask", "reached"),
    [("binary", [False] * 3), ("learned", [False, True, True]), ("gated", [True] * 3)],
)
def test_what_the_captions_loss_reaches_of_score_and_offsets(mask, reached):
    (model := build(mask))(batch())[2].backward()
    assert (model.proposer.heads[1][-1].bias.grad != 0).tolist() == reached


def test_the_gate_blends_the_window_with_the_learned_mask():
    model, anchors = build("gated").eval(), torch.tensor([[2.0, 9]] * 2)
    masks, _ = model.mask(anchors, torch.tensor([[30.0, 0, 0], [-30, 0, 0]]))
    torch.testing.assert_close(masks[0], proposals.window_of(anchors, 12)[0])
    torch.testing.assert_close(masks[1], model.masker(anchors, anchors)[1].sigmoid())


def test_rows_outside_a_binary_mask_cannot_change_the_caption():
    model, mask = build().eval(), proposals.window_of(torch.tensor([[2.0, 9]]), 12)
    rows = torch.randn(1, 12, 16)
    changed = rows + 5 * (1 - mask[..., None])
    torch.testing.assert_close(model.encoder(rows, mask), model.encoder(changed, mask))


def test_a_window_without_negatives_is_scored_on_its_positives():
    model = build().eval()
    logits = model.propose(batch().features)[1][..., 0].gather(1, batch().positives)
    expected = torch.nn.functional.softplus(-logits).mean() / 2
    torch.testing.assert_close(model(batch(negatives=(-1, -1)))[0], expected)


@torch.no_grad()
def test_cached_decoding_equals_recomputing():
    model, seen = build().eval(), []
    encoded = model.encoder(torch.randn(3, 12, 16))

    def choose(_, scores):
        seen.append(scores)
        return torch.randint(11, (3,))

    words = model.decoder.unroll(encoded, 6, choose)
    whole = model.decoder.out(model.decoder(words[:, :-1], encoded))
    torch.testing.assert_close(torch.stack(seen, dim=1), whole)


@torch.no_grad()
def test_a_caption_has_a_word_and_no_markers_and_nothing_after_its_end():
    model = build().eval()
    model.decoder.out.bias[[END, UNKNOWN, PAD]] = torch.tensor([50.0, 99, 99])
    words = model.caption(torch.randn(2, 12, 16), model.anchors[:2], torch.zeros(2, 3))
    assert words.shape == (2, 2)
    assert (words[:, 1] > UNKNOWN).all()


def test_scheduled_sampling_feeds_the_models_own_words():
    model, example = build().eval(), batch()
    encoded = model.encoder(torch.randn(4, 12, 16))
    own = model._sampled(example.words, encoded, 1.0)
    assert torch.equal(model.decoder.out(model.decoder(own[:, :-1], encoded)).argmax(2), own[:, 1:])
    assert torch.equal(model._sampled(example.words, encoded, 0.0), example.words)
    assert model(example, 1.0)[2] != model(example)[2]


def test_scheduled_sampling_under_autocast_trains_every_weight():
    with torch.autocast("cpu", torch.bfloat16):
        losses = (model := build("gated"))(batch(), 0.5)
    losses.sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())


def test_words():
    assert words_of(" Don\u2019t add SALT,pepper (or 1.5 cups)... Café!") == [
        *("don't", "add", "salt", "pepper", "or", "1.5", "cups", "café")
    ]
    vocabulary = Vocabulary(["add", "salt"])
    assert vocabulary.encode("Add more salt", 6) == [START, 4, UNKNOWN, 5, END, PAD]
    assert vocabulary.encode("add salt add salt", 4) == [START, 4, 5, END]
    assert vocabulary.decode([START, 5, 4, END, PAD]) == "salt add"
