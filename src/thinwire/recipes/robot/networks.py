"""The actor and the critics."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from thinwire import UsageError
from thinwire.recipes.fast_linear import Linear
from thinwire.recipes.robot.pooling import NormedPool
from thinwire.recipes.robot.settings import Layers, Settings
from thinwire.recipes.robot.spaces import Spaces

Observations = Mapping[str, Tensor]

_OUTPUT_RANGE = 3e-3
_DROPOUT, _GROUPS = 0.1, 4


class MLP(nn.Module):
    """Layers with activations, and then a plain one if there are `outputs`."""

    def __init__(self, inputs: int, layers: Layers, outputs: int = 0) -> None:
        super().__init__()
        stack: list[nn.Module] = []
        for width in layers.widths:
            stack += [Linear(inputs, width, layers.bias), *[nn.LayerNorm(width)] * layers.norm]
            stack += [nn.Dropout(_DROPOUT)] * layers.dropout
            stack.append(getattr(nn, layers.activation)(inplace=True))
            inputs = width
        if outputs:
            stack.append(last := nn.Linear(inputs, outputs))
            nn.init.uniform_(last.weight, -_OUTPUT_RANGE, _OUTPUT_RANGE)
            nn.init.uniform_(last.bias, -_OUTPUT_RANGE, _OUTPUT_RANGE)
        self.layers, self.width = nn.Sequential(*stack), outputs or inputs

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer.forward(x)  # Looking for hooks costs as much as a small layer.
        return x


class ObservationEncoder(nn.Module):
    """The last `history_len` observations as one row: their images' features, then vectors."""

    def __init__(self, spaces: Spaces, layers: Layers, history_len: int) -> None:
        super().__init__()
        self.width, stack = history_len * spaces.vector, list[nn.Module]()
        if spaces.image:
            channels, height, width = history_len * spaces.image[0], *spaces.image[1:]
            if min(height, width) < (least := 2 ** len(layers.widths)):
                raise UsageError(f"images must be {least}×{least} or more; got {height}×{width}")
            for more in layers.widths:
                groups = (_GROUPS if stack else history_len) if layers.groups else 1
                if channels % groups or more % groups:
                    raise UsageError(f"{channels} and {more} channels do not make {groups} groups")
                stack.append(
                    nn.Conv2d(channels, more, 3, padding=1, groups=groups, bias=layers.bias)
                )
                # What follows gives the same result after the pool, from a quarter of the work.
                stack.append(NormedPool() if layers.norm else nn.MaxPool2d(2))
                stack += [nn.Dropout2d(_DROPOUT)] * layers.dropout
                stack.append(getattr(nn, layers.activation)())
                channels, height, width = more, height // 2, width // 2
            self.width += channels * height * width
        self.convolutions = nn.Sequential(*stack)

    def forward(self, observations: Observations) -> Tensor:
        if "image" not in observations:
            return observations["vector"]
        pixels = observations["image"].to(torch.float32, memory_format=torch.channels_last) / 255
        features = self.convolutions(pixels).flatten(1)
        vector = observations.get("vector")
        return features if vector is None else torch.cat([features, vector], dim=1)


class Actor(nn.Module):
    def __init__(self, spaces: Spaces, image: Layers, main: Layers, history_len: int = 1) -> None:
        super().__init__()
        self.senses = ObservationEncoder(spaces, image, history_len)
        self.main = MLP(self.senses.width, main, spaces.actions)

    def forward(self, observations: Observations) -> Tensor:
        return self.main(self.senses(observations)).tanh()


class _Critic(nn.Module):
    def __init__(self, spaces: Spaces, settings: Settings) -> None:
        super().__init__()
        self.senses = ObservationEncoder(spaces, settings.critic_image, settings.history_len)
        self.action = MLP(spaces.actions, settings.critic_action)
        self.main = MLP(self.senses.width + self.action.width, settings.critic_main, 1)

    def forward(self, features: Tensor, actions: Tensor) -> Tensor:
        return self.main(torch.cat([features, self.action(actions)], dim=1))


class Critics(nn.Module):
    def __init__(self, spaces: Spaces, settings: Settings) -> None:
        super().__init__()
        self._each = [_Critic(spaces, settings) for _ in range(settings.critics)]
        self.each = nn.ModuleList(self._each)

    def forward(self, observations: Observations, actions: Tensor) -> tuple[Tensor, list[Tensor]]:
        """A column of values for each critic, and the features that each saw."""
        features = [critic.senses(observations) for critic in self._each]
        return self.values(features, actions), [each.detach() for each in features]

    def values(self, features: list[Tensor], actions: Tensor) -> Tensor:
        pairs = zip(self._each, features, strict=True)
        return torch.cat([critic(seen, actions) for critic, seen in pairs], dim=1)
