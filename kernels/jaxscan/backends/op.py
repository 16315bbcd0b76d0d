"""The `Op`, `Kernel` and `Backend` interfaces, and helpers for building test problems.

A spec is a `jax.ShapeDtypeStruct`. A parameter named `specs` is a tree of operands with a spec in
place of each array.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

Implementation = Literal["auto", "pallas", "cpu", "associative", "reference"]

type Residuals = Float[Array, " residuals"]
"""The values that a kernel's forward pass saves for its backward pass, in the kernel's layout."""


class CannotRunError(ValueError):
    """The requested implementation is unsupported, or JAXSCAN_KERNELS has an invalid value."""


@dataclasses.dataclass(frozen=True)
class Backend:
    """A platform and compiler that kernels are written for."""

    platform: str
    implementation: Implementation
    """The value of `implementation=` that selects its kernels."""
    requirement: str
    """The required hardware, as error messages describe it."""
    get_devices: Callable[[], Sequence[jax.Device]]
    """Returns the local devices that its kernels run on."""
    get_unsupported_reason: Callable[[], str | None]
    """Returns why none of its kernels can run in this process, or None."""
    get_fingerprint: Callable[[jax.Device], str]
    """Returns the hardware and compiler properties that a self-check's result depends on."""
    may_abort: bool = False
    """Whether a failed launch can terminate the process."""


def get_local_devices(platform: str) -> list[jax.Device]:
    """Returns this process's devices of `platform`, or an empty list if it is unavailable."""
    try:
        return jax.local_devices(backend=platform)
    except RuntimeError:  # The program is being compiled for another machine.
        return []


class Kernel[T]:
    """One backend's implementation of an op whose operands have type T.

    Subclasses are frozen dataclasses. Only `forward` and `backward` may read the operands' values;
    the other methods can receive specs.
    """

    backend: ClassVar[Backend]
    gradient_only: ClassVar[bool] = False
    """Whether the forward pass uses the op's XLA implementation."""
    forward_only: ClassVar[bool] = False
    """Whether the backward pass uses the op's XLA implementation."""
    needs_self_check: ClassVar[bool] = True
    """False for a kernel that only calls other ops, whose kernels are checked separately."""

    def get_unsupported_reason(self, operands: T) -> str | None:
        """Returns why the kernel does not support `operands`, or None if it does."""
        return None

    def is_faster_than_xla(self, operands: T) -> bool:
        """Returns whether "auto" should prefer the kernel to the XLA implementation."""
        return True

    def get_residual_size(self, operands: T) -> int:
        """Returns the number of float32 values that `forward` saves for `backward`."""
        return 0

    def forward(self, operands: T, save_residuals: bool) -> tuple[Any, Residuals | None]:
        """Returns the op's result, and the residuals if `save_residuals` and there are any."""
        raise NotImplementedError

    def backward(self, operands: T, residuals: Residuals | None, cotangent: Any) -> T:
        """Returns the gradients of `operands` given the result's `cotangent`; None for integers."""
        raise NotImplementedError

    def make_test_problem(self, operands: T) -> tuple["Kernel[T]", T]:
        """Returns a kernel and small specs that run the same code variant as `operands`.

        Every loop of the test problem runs more than once. Operands that have the same test
        problem share one self-check.
        """
        raise NotImplementedError

    def get_reference(self, op: "Op[T]", specs: T) -> Callable[[T], Any]:
        """Returns the function to check against, which rounds where the kernel does on `specs`."""
        return op.xla_implementations["reference"]

    def has_reduced_precision(self, specs: T) -> bool:
        """Returns whether the kernel rounds any value to less than float32 on `specs`."""
        return any(x.dtype == jnp.bfloat16 for x in jax.tree.leaves(specs))


def copy_dtypes[T](source: Any, specs: T) -> T:
    """Returns the shapes of `specs` with the dtypes of the corresponding leaves of `source`."""
    result: T = jax.tree.map(lambda spec, x: spec.update(dtype=x.dtype), specs, source)
    return result


def cast_like[T](arrays: T, specs: Any) -> T:
    """Casts each leaf of `arrays` to the dtype of the corresponding leaf of `specs`."""
    result: T = jax.tree.map(lambda x, spec: x.astype(spec.dtype), arrays, specs)
    return result


def make_float32_spec(*shape: int) -> Any:
    """Returns a float32 spec of `shape`, typed as Any so that it can replace an array."""
    return jax.ShapeDtypeStruct(shape, np.float32)


def sample_normal[T](specs: T, rng: np.random.Generator) -> T:
    """Samples a standard normal float32 array for each leaf of `specs`."""
    arrays: T = jax.tree.map(lambda spec: rng.standard_normal(spec.shape, np.float32), specs)
    return arrays


def sample_bfloat16_exact[T](specs: T, rng: np.random.Generator) -> T:
    """Samples like `sample_normal`, but only values that rounding to bfloat16 does not change."""
    samples = sample_normal(specs, rng)
    arrays: T = jax.tree.map(lambda x: x.astype(jnp.bfloat16).astype(np.float32), samples)
    return arrays


def sample_fan_in_scaled[T](specs: T, rng: np.random.Generator) -> T:
    """Samples like `sample_normal`, and divides each matrix named "weight" by sqrt(fan-in)."""

    def scale_weight(path: Any, x: np.ndarray) -> np.ndarray:
        is_weight_matrix = x.ndim == 2 and "weight" in jax.tree_util.keystr(path)
        return x * x.shape[1] ** -0.5 if is_weight_matrix else x

    arrays: T = jax.tree.map_with_path(scale_weight, sample_normal(specs, rng))
    return arrays


@dataclasses.dataclass(frozen=True, eq=False)
class Op[T]:
    """An operation on operands of type T, with all of its implementations."""

    name: str
    xla_implementations: Mapping[str, Callable[[T], Any]]
    """Implementations without kernels, fastest first. "reference" defines the op."""
    kernels: tuple[Kernel[T], ...]
    """In order of preference."""
    make_abstract_result: Callable[[T], Any]
    """Returns any value of the result's shape and dtype, and is cheap to trace."""
    sample_operands: Callable[[T, np.random.Generator], T] = sample_normal
    """Returns random operands for the specs of a self-check."""
    logs_selection: bool = False
    """Whether the selected implementation is logged at level INFO instead of DEBUG."""
    insert_inputs: Callable[[T, Any], Any] = lambda _, result: result
    """Inserts the operands that the op returns unchanged into a kernel's result, so that JAX does
    not treat them as outputs of the kernel."""

    @property
    def fallback(self) -> str:
        """The name of the XLA implementation that "auto" uses when no kernel applies."""
        return next(iter(self.xla_implementations))

    @property
    def implementations(self) -> tuple[str, ...]:
        """The valid values of `implementation=`."""
        kernel_names = dict.fromkeys(kernel.backend.implementation for kernel in self.kernels)
        return ("auto", *kernel_names, *self.xla_implementations)
