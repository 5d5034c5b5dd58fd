"""Build the model that `--model` names."""

import copy
import inspect
import pkgutil

import torch
from torch import Tensor, nn

from thinwire import UsageError
from thinwire.recipes.extras import import_from_current_folder_too
from thinwire.recipes.image.resnet import ResNet
from thinwire.recipes.image.transforms import View

BUILT_IN = {"resnet20": 3, "resnet110": 18}


def channels_for(name: str, stored: int) -> int:
    """Other people's models expect colour, so grey images are repeated for them."""
    return stored if name in BUILT_IN else 3


def build_model(name: str, classes: int, view: View) -> nn.Module:
    if name in BUILT_IN:
        model: nn.Module = ResNet(BUILT_IN[name], classes, view.channels)
        return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    model = _call_factory(name, classes)
    _try_out(name, model, classes, view)
    return model


def _call_factory(name: str, classes: int) -> nn.Module:
    module, _, attribute = name.partition(":")
    if not module or not attribute:
        raise UsageError(
            f"unknown model {name!r}; choose from: {', '.join(BUILT_IN)}, or give "
            "package.module:factory, such as torchvision.models:resnet50"
        )
    try:
        import_from_current_folder_too()
        factory = pkgutil.resolve_name(name)
        parameters = inspect.signature(factory).parameters.values()
        told = any(p.name == "num_classes" or p.kind is p.VAR_KEYWORD for p in parameters)
        model = factory(num_classes=classes) if told else factory()
    except ModuleNotFoundError as error:
        choices = ", ".join(BUILT_IN)
        raise UsageError(
            f"the model {name}: {error}. Install it, or set --model to one of: {choices}"
        ) from error
    except Exception as error:  # The user's code may raise anything.
        raise UsageError(f"--model {name}: {type(error).__name__}: {error}") from error
    if not isinstance(model, nn.Module):
        raise UsageError(f"--model {name} returned a {type(model).__name__}, not a torch module")
    if not any(param.requires_grad for param in model.parameters()):
        raise UsageError(f"--model {name} has no parameters to train")
    return model


def _try_out(name: str, model: nn.Module, classes: int, view: View) -> None:
    """Train a copy for one pass, and freeze what that leaves out, for which DDP would wait."""
    shape, trial = (2, view.channels, view.height, view.width), copy.deepcopy(model).train()
    try:
        logits = trial(torch.randn(shape))
    except Exception as error:
        raise UsageError(f"--model {name} fails on images of shape {shape}: {error}") from error
    if not isinstance(logits, Tensor) or logits.dim() != 2 or logits.shape[1] < classes:
        found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise UsageError(f"--model {name} must return logits of shape {(2, classes)}, not {found}")
    logits.sum().backward()
    for param, tried in zip(model.parameters(), trial.parameters(), strict=True):
        param.requires_grad_(tried.grad is not None)
    model.train()
