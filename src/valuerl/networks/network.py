"""The one network: convolutions for each image, then dense layers over all features."""

from typing import Any

import numpy as np
from jaxtyping import Float

from valuerl.arrays import Array
from valuerl.networks.convolution import Convolution, create_stack
from valuerl.networks.inputs import Inputs
from valuerl.networks.layers import LayerNorm, Linear, relu
from valuerl.networks.pytree import pytree
from valuerl.spaces.observations import Leaf


@pytree
class Network:
    stacks: tuple[tuple[Convolution, ...], ...]
    hidden: tuple[Linear, ...]
    norms: tuple[LayerNorm | None, ...]
    output: Linear

    @staticmethod
    def create(
        rng: np.random.Generator,
        leaves: tuple[Leaf, ...],
        hidden: tuple[int, ...],
        outputs: int,
        *,
        extra_inputs: int = 0,
        layer_norm: bool = False,
        noisy: bool = False,
    ) -> Any:
        stacks = [create_stack(rng, *leaf.image_shape) for leaf in leaves if leaf.kind == "image"]
        inputs = extra_inputs + sum(leaf.width for leaf in leaves if leaf.kind != "image")
        widths = [inputs + sum(features for _, features in stacks), *hidden, outputs]
        *layers, output = (
            Linear.create(rng, widths[i], widths[i + 1], noisy) for i in range(len(widths) - 1)
        )
        norms = tuple(LayerNorm.create(width) if layer_norm else None for width in hidden)
        return Network(tuple(stack for stack, _ in stacks), tuple(layers), norms, output)

    def __call__(self, inputs: Inputs, *extra: Array) -> Float[Array, "batch outputs"]:
        features = [*inputs.vectors, *extra]
        for stack, image in zip(self.stacks, inputs.images, strict=True):
            for convolution in stack:
                image = relu(convolution(image))
            features.append(image.reshape(image.shape[0], -1))
        x = features[0]
        if len(features) > 1:
            x = x.__array_namespace__().concatenate(features, -1)
        for layer, norm in zip(self.hidden, self.norms, strict=True):
            x = relu(layer(x) if norm is None else norm(layer(x)))
        return self.output(x)
