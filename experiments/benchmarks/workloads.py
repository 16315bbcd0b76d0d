"""The scans and training steps that the benchmarks measure."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrestore.models.scan_orders import make_scan_orders
from jaxscan import Implementation, multi_head_scan, selective_scan
from jaxscan.ops.scan.gpu.tiling import Tiling
from jaxscan.ops.scan.operands import Sizes

_DELTA_BIAS_MEAN = -4.5
"""Its softplus is about 0.01, the typical `delta` of a newly initialized model."""

_OUTPUT_SAMPLE_SIZE = 32


class ScanShape(NamedTuple):
    """The dimensions of a selective scan. `channels` counts the channels of all groups."""

    batch: int
    length: int
    channels: int
    groups: int
    states: int

    def __str__(self) -> str:
        return f"{self.batch}x{self.length}x{self.channels} g{self.groups} n{self.states}"

    @property
    def sizes(self) -> Sizes:
        """The same dimensions as the kernels take them, with the channels of one group."""
        group_channels = self.channels // self.groups
        return Sizes(self.batch, self.length, self.groups, group_channels, self.states)

    @property
    def element_count(self) -> int:
        """The number of (token, channel, state) triples, to which the work is proportional."""
        return self.batch * self.length * self.channels * self.states

    @property
    def is_fusable(self) -> bool:
        """Whether the GPU kernels of `multi_head_scan` compute delta, B and C themselves."""
        return Tiling.from_sizes(self.sizes, fused=True).channel_block_count == 1

    def get_input_shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the shapes of the arguments of `selective_scan` and of y's cotangent, `dy`."""
        sequence_shape = (self.batch, self.length, self.channels)
        projection_shape = (self.batch, self.length, self.groups, self.states)
        return {
            "u": sequence_shape,
            "delta": sequence_shape,
            "A": (self.channels, self.states),
            "B": projection_shape,
            "C": projection_shape,
            "D": (self.channels,),
            "delta_bias": (self.channels,),
            "dy": sequence_shape,
        }

    def make_inputs(self) -> list[jax.Array]:
        """Returns random arrays in the order of `get_input_shapes`.

        `A` and `delta_bias` have the magnitudes of a newly initialized model.
        """
        shapes = self.get_input_shapes()
        keys = jax.random.split(jax.random.key(0), len(shapes))
        inputs = {
            name: jax.random.normal(key, shape)
            for key, (name, shape) in zip(keys, shapes.items(), strict=True)
        }
        inputs["A"] = -jnp.broadcast_to(jnp.arange(1.0, self.states + 1), shapes["A"])
        inputs["delta_bias"] += _DELTA_BIAS_MEAN
        return list(inputs.values())

    def make_multi_head_inputs(self) -> list[jax.Array]:
        """Returns the arguments of `multi_head_scan`, then y's cotangent.

        The scan orders and the rank of the `delta` projection are EAMamba's.
        """
        u, _, A, _, _, D, delta_bias, dy = self.make_inputs()
        batch, length, heads, channels, states = self.sizes
        rank = max(1, channels // 2)
        x_key, dt_key = jax.random.split(jax.random.key(1))
        x_proj = jax.random.normal(x_key, (heads, rank + 2 * states, channels)) / channels
        dt_proj = jax.random.normal(dt_key, (heads, channels, rank)) / rank
        # The image is as nearly square as a height that is a power of two allows.
        height = math.gcd(length, 2 ** (length.bit_length() // 2))
        order, inverse = make_scan_orders(["diagonal", "2d"], range(4), height, length // height)
        return [
            u.reshape(batch, length, heads, channels),
            order[-heads:],
            inverse[-heads:],
            x_proj,
            dt_proj,
            delta_bias.reshape(heads, channels),
            A.reshape(heads, channels, states),
            D.reshape(heads, channels),
            dy.reshape(batch, length, heads, channels),
        ]


class ModelWorkload(NamedTuple):
    """A shipped config, and the (batch, height, width) of its input."""

    config_name: str
    shape: tuple[int, int, int]


def compute_scan_vjp(inputs: list[jax.Array], implementation: Implementation) -> list[jax.Array]:
    """Returns y and the seven gradients of `selective_scan`, for `ScanShape.make_inputs()`."""
    *primals, dy = inputs

    def run_scan(*operands: jax.Array) -> jax.Array:
        u, delta, A, B, C, D, delta_bias = operands
        y: jax.Array = selective_scan(
            *(u, delta, A, B, C, D),
            delta_bias=delta_bias,
            delta_softplus=True,
            implementation=implementation,
        )
        return y

    y, pullback = jax.vjp(run_scan, *primals)
    return [y, *pullback(dy)]


def compute_multi_head_scan_vjp(
    inputs: list[jax.Array], implementation: Implementation
) -> list[jax.Array]:
    """Returns y and the six gradients of `multi_head_scan`, for `make_multi_head_inputs()`."""
    x, order, inverse, *weights, dy = inputs
    run_scan = functools.partial(multi_head_scan, implementation=implementation)
    y, pullback = jax.vjp(lambda x, *weights: run_scan(x, order, inverse, *weights), x, *weights)
    return [y, *pullback(dy)]


# (length, channels, groups, states) of each layer, for a 256x256 image.
_EAMAMBA_LAYERS = [
    (65536, 64, 8, 16),
    (65536, 128, 8, 16),
    (16384, 128, 8, 16),
    (4096, 256, 8, 16),
    (1024, 512, 8, 16),
]
_PIXMAMBA_LAYERS = [
    (65536, 128, 4, 12),
    (4096, 512, 2, 16),
    (1024, 1024, 2, 16),
    (256, 2048, 2, 16),
]

MODEL_SCANS = [
    *(ScanShape(1, *layer) for layer in _EAMAMBA_LAYERS + _PIXMAMBA_LAYERS),
    # EAMamba's 128x128 training patches have a quarter of the tokens.
    *(ScanShape(8, length // 4, *dimensions) for length, *dimensions in _EAMAMBA_LAYERS),
    *(ScanShape(16, *layer) for layer in _PIXMAMBA_LAYERS),
]
"""Every layer of both models, at batch 1 and at the training batch size."""

LANGUAGE_MODEL_SCAN = ScanShape(8, 4096, 2048, 1, 16)

TRAINING_STEPS = [ModelWorkload("sidd", (8, 128, 128)), ModelWorkload("uieb", (16, 256, 256))]
"""The part of each model's first training batch that one GPU processes at a time."""

SMOKE_SCAN = ScanShape(1, 40, 4, 2, 2)
SMOKE_STEP = ModelWorkload("demo", (1, 16, 16))

SCAN_PROFILE_REPEATS = 5


def list_timed_scans(smoke: bool) -> list[ScanShape]:
    """Returns the shapes at which both our scan and mamba-ssm's are timed."""
    return [SMOKE_SCAN] if smoke else [*MODEL_SCANS, LANGUAGE_MODEL_SCAN]


def sample_scan_output(y: Any) -> list[float]:
    """Returns 32 values of the last token of `y`, to compare implementations across processes.

    `y` is a JAX array or a PyTorch tensor of shape (batch, length, channels).
    """
    return list(y[-1, -1, -_OUTPUT_SAMPLE_SIZE:].tolist())
