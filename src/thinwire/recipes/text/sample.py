"""Continue a prompt with a trained model."""

import codecs
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from tyro.conf import Positional

from thinwire import ThinwireError
from thinwire.recipes.model_files import load_model
from thinwire.recipes.options import require_positive, require_seed
from thinwire.recipes.text.model import ByteTransformer, Shape


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Print a prompt and the model's continuation."""

    run: Positional[Path] = Path("runs/text")
    """A run folder, or its model file."""
    prompt: str = ""
    """Text to continue."""
    length: int = 400
    """Bytes to generate."""
    temperature: float = 0.8
    """Higher is more varied, and 0 always takes the likeliest byte."""
    seed: int = 42
    """Fixes the random choices."""


def sample(options: Sampling) -> Iterator[str]:
    """The prompt, then the continuation as it is made."""
    require_positive(options, "length", "temperature", or_zero=True)
    require_seed(options.seed)
    saved = load_model(options.run, "text")
    with saved.reading_details() as details, torch.device("meta"):
        shape = Shape(**details)
        shape.check()
        model = ByteTransformer(shape).eval()
    saved.load_into(model)

    yield options.prompt
    generator = torch.Generator().manual_seed(options.seed)
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    text = list(os.fsencode(options.prompt or "\n"))
    for _ in range(options.length):
        with torch.no_grad():
            logits = model(torch.tensor([text[-model.context :]]))[0, -1].double()
        if not logits.isfinite().all():
            raise ThinwireError(f"{saved.path} has damaged weights: its output is not finite")
        # The Gumbel trick, in a form that holds at any temperature down to 0.
        noise = -torch.empty_like(logits).exponential_(generator=generator).log()
        text.append(int((logits + options.temperature * noise).argmax()))
        yield decoder.decode(bytes(text[-1:]))
