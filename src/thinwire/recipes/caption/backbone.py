"""A pretrained image model from Hugging Face, as a maker of feature rows."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from thinwire import ThinwireError, UsageError
from thinwire.recipes.caption.frames import RowFrames
from thinwire.recipes.extras import from_extra
from thinwire.recipes.options import require_between

_SIDES = (16, 1024)
_PIXELS_AT_ONCE = {"cpu": 2**18, "cuda": 2**23}


class Backbone:
    def __init__(self, name: str, side: int | None, device: torch.device) -> None:
        require_between("--image-size", side, *_SIDES)
        self._device = device
        model, settings, self._has_own_pooler = _load(name)
        self._model = model.to(device, torch.float32).eval()
        self.side = side or _side_in(settings)
        self._mean, self._spread = (
            torch.tensor(settings.get(key, default), device=device).reshape(-1, 1, 1) * 255
            for key, default in (("image_mean", 0.5), ("image_std", 0.5))
        )
        try:
            self._rows_of(torch.zeros(1, self.side, self.side, 3))
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise UsageError(f"{name} cannot take pictures of side {self.side}: {error}") from None

    def streams(self, frames: Iterable[RowFrames]) -> list[NDArray[np.float32]]:
        """Appearance, and if the frames have it, motion: how the picture changes."""
        at_once, frames = max(_PIXELS_AT_ONCE[self._device.type] // self.side**2, 1), iter(frames)
        appearance, motion = [], []
        while batch := list(itertools.islice(frames, at_once)):
            pictures = torch.from_numpy(np.stack([each.picture for each in batch]))
            appearance.append(self._rows_of(pictures))
            if later := [each.later for each in batch if each.later is not None]:
                change = torch.from_numpy(np.stack(later)).float() - pictures
                motion.append(self._rows_of(127.5 + change / 2))
        return [torch.cat(rows).numpy() for rows in (appearance, motion) if rows]

    @torch.inference_mode()
    def _rows_of(self, pictures: Tensor) -> Tensor:
        pixels = (pictures.to(self._device).permute(0, 3, 1, 2) - self._mean) / self._spread
        output = self._model(pixel_values=pixels)
        if self._has_own_pooler and (pooled := getattr(output, "pooler_output", None)) is not None:
            return pooled.flatten(1).cpu().clone()
        states = output.last_hidden_state
        return states.mean(dim=(2, 3) if states.ndim == 4 else 1).cpu()


def _load(name: str) -> tuple[Any, dict[str, Any], bool]:
    transformers = from_extra("caption", "transformers")
    transformers.logging.set_verbosity_error()  # It lists the classifier that we do not use.
    transformers.logging.disable_progress_bar()
    try:
        settings, _ = transformers.ImageProcessingMixin.get_image_processor_dict(name)
        model, report = transformers.AutoModel.from_pretrained(
            name, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:  # The hub, the network and each architecture have their own.
        reason = " ".join(str(error).split())[:400]
        raise ThinwireError(
            f"cannot load the backbone {name}: {reason}\nIt must be an image model on Hugging "
            "Face, or a folder that holds one, with safetensors weights"
        ) from None
    # A layer that the file lacks would be random, and differ between `extract` and `describe`.
    if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
        raise ThinwireError(f"the backbone {name} has no weights for {missing[0]}")
    return getattr(model, "vision_model", model), settings, not report["missing_keys"]


def _side_in(settings: dict[str, Any]) -> int:
    size = settings.get("crop_size") or settings.get("size") or 224
    return min(filter(None, size.values())) if isinstance(size, dict) else size
