"""The one network: convolutions or a user's encoder, perhaps a GRU, then dense layers."""

from typing import Any

import numpy as np
from jaxtyping import Float

from valuerl.arrays import Array
from valuerl.networks.convolution import Convolution, create_stack
from valuerl.networks.encoder import Encoder
from valuerl.networks.inputs import Inputs
from valuerl.networks.layers import LayerNorm, Linear, relu
from valuerl.networks.pytree import pytree
from valuerl.networks.recurrence import GRU, Hidden
from valuerl.spaces.observations import Leaf


@pytree
class Network:
    stacks: tuple[tuple[Convolution, ...], ...]
    hidden: tuple[Linear, ...]
    norms: tuple[Any, ...]
    output: Linear
    encoder: Encoder | None = None
    recurrence: Any = None  # A GRU. While acting, its state stands here.

    @staticmethod
    def create(
        rng: np.random.Generator,
        reads: tuple[Leaf, ...] | Encoder,
        hidden: tuple[int, ...],
        outputs: int,
        *,
        extra_inputs: int = 0,
        layer_norm: bool = False,
        layer_norm_images: bool = False,
        slim_images: bool = False,
        noisy: bool = False,
        recalled_inputs: int = 0,
        memory_size: int = 0,
    ) -> Any:
        encoder, leaves = (reads, ()) if isinstance(reads, Encoder) else (None, reads)
        images = [leaf.image_shape for leaf in leaves if leaf.kind == "image"]
        stacks = [create_stack(rng, shape, layer_norm_images, slim_images) for shape in images]
        inputs = encoder.width if encoder else sum(x.width for x in leaves if x.kind != "image")
        inputs += recalled_inputs + sum(width for _, width in stacks)
        widths = [inputs + extra_inputs + memory_size, *hidden, outputs]
        *layers, output = (
            Linear.create(rng, widths[i], widths[i + 1], noisy) for i in range(len(widths) - 1)
        )
        norms = tuple(LayerNorm.create(width) if layer_norm else None for width in hidden)
        gru = GRU.create(rng, inputs, memory_size) if memory_size else None
        return Network(tuple(x for x, _ in stacks), tuple(layers), norms, output, encoder, gru)

    def __call__(self, inputs: Inputs, *extra: Array) -> Float[Array, "batch outputs"]:
        return self.output(self.through(self.features(inputs, *extra)))

    def features(self, inputs: Inputs, *extra: Array) -> Float[Array, "batch width"]:
        """What the first dense layer reads."""
        if self.recurrence is None:
            return self._perceived(inputs, *extra)
        if inputs.sequence is None:
            return self._perceived(inputs, *extra, self.recurrence)
        steps, follows, places = inputs.sequence
        states = self.recurrence(self._perceived(steps), follows, places)
        return self._perceived(inputs, *extra, states)

    def recalling(self, state: Hidden, inputs: Inputs) -> Hidden:
        """Its GRU's state after one more step."""
        return self.recurrence.step(state, self._perceived(inputs))

    def _perceived(self, inputs: Inputs, *extra: Array) -> Float[Array, "batch width"]:
        features = [*inputs.vectors, *extra]
        if self.encoder:
            x = self.encoder(inputs.whole)
            if (belongs := inputs.belongs) is not None:
                x = (x * belongs.reshape(-1, 1)).reshape(-1, belongs.shape[1] * x.shape[1])
            features.insert(0, x)
        for stack, image in zip(self.stacks, inputs.images, strict=True):
            for convolution in stack:
                image = relu(convolution(image))
            features.append(image.reshape(image.shape[0], -1))
        x = features[0]
        return x.__array_namespace__().concatenate(features, -1) if len(features) > 1 else x

    def through(
        self, x: Float[Array, "batch inputs"], layers: slice = slice(None)
    ) -> Float[Array, "batch width"]:
        for layer, norm in zip(self.hidden[layers], self.norms[layers], strict=True):
            x = relu(layer(x) if norm is None else norm(layer(x)))
        return x
