"""Options that select how a network is computed."""

from dataclasses import dataclass
from typing import Literal

from jaxrestore.config.base import BaseConfig
from jaxrestore.errors import require

Precision = Literal["float32", "tf32", "bfloat16"]


@dataclass(frozen=True)
class Compute(BaseConfig):
    """How a network is computed. The same weights are valid for every choice."""

    precision: Precision = "float32"
    """The precision of matrix products and convolutions. tf32 equals float32 except on recent
    NVIDIA GPUs."""
    scan: Literal["auto", "pallas", "cpu", "associative", "reference"] = "auto"
    """The implementation of the selective scan."""
    remat: bool = True
    """Recompute blocks in the backward pass to save memory. Some residuals are still saved."""
    kernels: bool = True
    """Use the custom kernels. Without them the network is slower, but supports every JAX
    transformation."""

    def check(self) -> None:
        require(
            self.kernels or self.scan not in ("pallas", "cpu"),
            f"scan={self.scan!r} is a custom kernel and requires kernels=True, got kernels=False",
        )
