"""The Masked Transformer: it proposes events, and captions each through a mask."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, smooth_l1_loss

from thinwire.recipes.caption import proposals
from thinwire.recipes.caption.shape import Settings, Shape
from thinwire.recipes.caption.transformer import Decoder, Encoder
from thinwire.recipes.caption.vocabulary import END, PAD, START, UNKNOWN

LOSSES = ("cls", "reg", "sent", "mask")


class Example(NamedTuple):
    """One event in one window. The model takes batches of these."""

    features: Tensor
    segment: Tensor
    positives: Tensor
    """Anchors' numbers. The first is the one that is captioned."""
    negatives: Tensor
    """As many, or -1 throughout if the window has none."""
    words: Tensor


class MaskedTransformer(nn.Module):
    anchors: Tensor

    def __init__(self, shape: Shape, words: int, settings: Settings | None = None) -> None:
        super().__init__()
        self.shape, settings = shape, settings or Settings()
        self.encoder = Encoder(shape, settings.in_emb_dropout, settings.attn_dropout)
        self.proposer = proposals.Proposer(shape)
        self.masker = None if shape.mask == "binary" else proposals.Masker(shape)
        self.decoder = Decoder(shape, words, settings.cap_dropout)
        self.register_buffer("anchors", torch.from_numpy(shape.anchors()).float(), persistent=False)

    def forward(self, batch: Example, sample_prob: float = 0.0) -> Tensor:
        """The four losses, each as a mean."""
        embedded, outputs = self.propose(batch.features)
        positive, negative = (
            outputs.take_along_dim(numbers.clamp(min=0)[..., None], dim=1)
            for numbers in (batch.positives, batch.negatives)
        )
        logits = torch.cat([positive[..., 0], negative[..., 0]], dim=1)
        labels = torch.cat([torch.ones_like(batch.positives), torch.zeros_like(batch.negatives)], 1)
        counts = torch.cat([batch.positives, batch.negatives], dim=1) >= 0
        scoring = binary_cross_entropy_with_logits(logits, labels.float(), counts.float())

        anchors = self.anchors[batch.positives]
        wanted = proposals.offsets_to(batch.segment[:, None], anchors)
        regression = smooth_l1_loss(positive[..., 1:], wanted)

        mask, masking = self.mask(anchors[:, 0], positive[:, 0])
        encoded = self.encoder(embedded, mask)
        given = self._sampled(batch.words, encoded, sample_prob) if sample_prob else batch.words
        scores = self.decoder.out(self.decoder(given[:, :-1], encoded)).flatten(0, 1)
        captioning = cross_entropy(scores, batch.words[:, 1:].flatten(), ignore_index=PAD)
        return torch.stack([scoring, regression, captioning, masking])

    def propose(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The embedded rows, and the proposer's outputs for every anchor."""
        embedded = self.encoder.embed(features)
        return embedded, self.proposer(self.encoder(embedded)[-1])

    def mask(self, anchors: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """A weight for each row under each proposal, and the mask's own loss."""
        segments = proposals.shifted(anchors, outputs[:, 1:])
        binary = proposals.window_of(segments, self.shape.slide_window_size)
        if self.masker is None:
            return binary, binary.new_zeros(())
        logits = self.masker(segments, anchors)
        gate = outputs[:, :1].sigmoid() if self.shape.mask == "gated" else 0.0
        loss = binary_cross_entropy_with_logits(logits, binary)
        return gate * binary + (1 - gate) * logits.sigmoid(), loss

    def caption(self, embedded: Tensor, anchors: Tensor, outputs: Tensor) -> Tensor:
        """The most likely word at each place, and PAD after END."""
        has_ended = torch.zeros(len(embedded), dtype=torch.bool, device=embedded.device)

        def choose(place: int, scores: Tensor) -> Tensor | None:
            scores[:, [PAD, START, UNKNOWN, *[END] * (place == 1)]] = -torch.inf
            words = scores.argmax(dim=1).masked_fill(has_ended, PAD)
            return None if has_ended.logical_or_(words == END).all() else words

        encoded = self.encoder(embedded, self.mask(anchors, outputs)[0])
        return self.decoder.unroll(encoded, self.shape.max_sentence_len - 1, choose)

    @torch.no_grad()
    def _sampled(self, words: Tensor, encoded: list[Tensor], probability: float) -> Tensor:
        """Scheduled sampling: the model's own guess stands in for some of the true words."""
        is_own = torch.rand(words.shape, device=words.device) < probability

        def choose(place: int, scores: Tensor) -> Tensor:
            return scores.argmax(dim=1).where(is_own[:, place], words[:, place])

        # Autocast would keep these casts of the weights, which have no gradient, for the real pass.
        with torch.autocast(words.device.type, enabled=False):
            return self.decoder.unroll([x.float() for x in encoded], words.shape[1], choose)
