"""The training state, and the data-parallel step that updates it."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, Mesh, NamedSharding
from jaxtyping import Array, Bool, Float, Int

from jaxrestore import models
from jaxrestore.config import Config, Stage
from jaxrestore.models import Features, Training, Variables
from jaxrestore.models.network import AUXILIARY_OUTPUTS
from jaxrestore.plugins import Loss
from jaxrestore.training.freezing import FrozenVariables, find_frozen_variables
from jaxrestore.training.initialization import initialize_variables
from jaxrestore.training.optimizer import (
    bound_updated_norm,
    compute_global_norm,
    compute_learning_rate,
    make_optimizer,
)
from jaxrestore.training.partition import BatchPartition, get_memory_limit, get_stage_budget

_DATA_AXIS = "data"


class Batch(NamedTuple):
    """A global batch, as m microbatches that each have b samples over all devices."""

    input: Float[Any, "m b h w c"]
    target: Float[Any, "m b h*scale w*scale c"]
    index: Int[Any, "m b"]
    """Each sample's index in the global batch, or -1 for padding."""


class TrainState(NamedTuple):
    """Everything that a checkpoint stores. The field names are keys in the checkpoint."""

    step: Int[Array, ""]
    """The number of completed steps, including skipped ones."""
    params: Any
    stats: Any
    """The batch_stats collection, which is empty without batch normalization."""
    optimizer: optax.OptState
    average: Any
    """The EMA of `params`, or None."""
    skipped: Int[Array, ""]
    """The number of updates that were discarded because a value was not finite."""

    def get_inference_variables(self) -> Variables:
        """Returns the Flax variables to validate and export, with the EMA if there is one."""
        params = self.params if self.average is None else self.average
        return {"params": params, "batch_stats": self.stats} if self.stats else {"params": params}


class StepMetrics(NamedTuple):
    """The scalar results of one step, which are equal on all devices."""

    loss: Float[Array, ""]
    grad_norm: Float[Array, ""]
    """The global norm of the gradient before clipping. Frozen parameters do not count."""
    lr: Float[Array, ""]
    finite: Bool[Array, ""]
    """Whether the update was applied."""
    skipped: Int[Array, ""]
    stop: Bool[Array, ""]
    """Whether any process has requested a stop."""


def make_mesh(devices: Sequence[jax.Device]) -> Mesh:
    """Returns a one-dimensional mesh of `devices` for data parallelism."""
    return Mesh(np.array(devices), (_DATA_AXIS,), axis_types=(AxisType.Auto,))


def get_replicated_sharding(mesh: Mesh) -> NamedSharding:
    """Returns the sharding of a `TrainState`, which every device holds in full."""
    return NamedSharding(mesh, jax.P())


def get_batch_sharding(mesh: Mesh) -> NamedSharding:
    """Returns the sharding of a `Batch`, which splits the second axis over the devices."""
    return NamedSharding(mesh, jax.P(None, _DATA_AXIS))


def _initialize_state(config: Config, variables: Variables) -> TrainState:
    params, zero = variables["params"], jnp.zeros((), jnp.int32)
    with jax.enable_x64(False):  # The dtypes in a checkpoint must not depend on JAX_ENABLE_X64.
        optimizer_state = make_optimizer(config.optimizer).init(params)
    ema = None if config.optimizer.ema is None else params
    return TrainState(zero, params, variables.get("batch_stats", {}), optimizer_state, ema, zero)


def create_train_state(config: Config, variables: Variables | None = None) -> TrainState:
    """Returns the state at step 0 as NumPy arrays, from `variables` or else from `config.seed`."""
    if variables is None:
        variables = initialize_variables(config)
    state: TrainState = jax.device_get(
        jax.jit(functools.partial(_initialize_state, config))(variables)
    )
    return state


def get_state_shapes(config: Config) -> TrainState:
    """Returns a state whose leaves are `jax.ShapeDtypeStruct`s."""
    variable_shapes = models.build(config.model).get_variable_shapes()
    shapes: TrainState = jax.eval_shape(
        functools.partial(_initialize_state, config), variable_shapes
    )
    return shapes


def make_abstract_arguments(
    config: Config, stage: Stage, mesh: Mesh
) -> tuple[TrainState, Batch, Any]:
    """Returns the sharded shapes of the step's arguments in `stage`, for `make_step(...).lower`."""
    partition = BatchPartition.from_pixel_budget(
        stage.batch, stage.crop, mesh.size, config.pixels_per_pass
    )
    batch_shape = partition.get_sample_indices().shape
    make_spec = functools.partial(jax.ShapeDtypeStruct, sharding=get_batch_sharding(mesh))
    model, target_size = config.model, stage.crop * config.model.scale
    batch = Batch(
        make_spec((*batch_shape, stage.crop, stage.crop, model.in_channels), jnp.float32),
        make_spec((*batch_shape, target_size, target_size, model.out_channels), jnp.float32),
        make_spec(batch_shape, jnp.int32),
    )
    state = jax.tree.map(
        lambda spec: spec.update(sharding=get_replicated_sharding(mesh)), get_state_shapes(config)
    )
    return state, batch, make_spec((1, mesh.size), bool)


def compute_sample_losses(
    config: Config, output: Features, target: Features, sample_mask: Float[Array, " b"]
) -> Float[Array, " b"]:
    """Returns the weighted sum of the config's losses for each sample, or 0 for padding.

    Each sample is scored separately, so that no loss depends on the batch's partition.
    `sample_mask` is 0 for padding and 1 otherwise.
    """

    def compute_loss(output: Array, target: Array) -> Array:
        terms = [
            loss.weight * jnp.mean(loss(output[None], target[None]))
            for loss in Loss.parse_list(config.loss)
        ]
        return jnp.stack(terms).sum()

    # The loss of an all-zero padding sample can be NaN, and 0 * NaN would reach the gradient.
    output = jnp.where(sample_mask[:, None, None, None] > 0, output, jax.lax.stop_gradient(output))
    return jnp.where(sample_mask > 0, jax.vmap(compute_loss)(output, target), 0)


def _compute_gradients(
    config: Config, stage_budget: int, frozen: FrozenVariables, state: TrainState, batch: Batch
) -> tuple[Float[Array, ""], Any, Any]:
    """Runs on each device. Returns the global batch's loss, gradients and new batch statistics."""
    network = models.build(config.model, config.compute)
    step_key = jax.random.fold_in(jax.random.key(config.seed), state.step)
    sample_count = jax.lax.psum((batch.index >= 0).sum(), _DATA_AXIS)

    def compute_microbatch_loss(params: Any, stats: Any, microbatch: Batch) -> tuple[Array, Any]:
        sample_mask = (microbatch.index >= 0).astype(jnp.float32)
        sample_keys = jax.vmap(jax.random.fold_in, (None, 0))(step_key, jnp.abs(microbatch.index))
        with frozen.use_running_statistics():
            output, mutated = network.apply(
                {"params": frozen.stop_gradients(params), "batch_stats": stats},
                microbatch.input,
                Training(sample_keys, sample_mask, _DATA_AXIS, stage_budget),
                mutable=["batch_stats", AUXILIARY_OUTPUTS],
                rngs={"dropout": sample_keys[0]},
            )
        losses = compute_sample_losses(config, output, microbatch.target, sample_mask)
        for auxiliary_output in jax.tree.leaves(mutated.get(AUXILIARY_OUTPUTS)):
            target = jax.image.resize(microbatch.target, auxiliary_output.shape, "linear")
            weight = config.model.auxiliary_loss_weight
            losses += weight * compute_sample_losses(config, auxiliary_output, target, sample_mask)
        return losses.sum() / sample_count, mutated.get("batch_stats", {})

    def accumulate_gradients(
        carry: tuple[Any, Any], microbatch: Batch
    ) -> tuple[tuple[Any, Any], None]:
        sums, stats = carry
        (loss, stats), gradients = jax.value_and_grad(compute_microbatch_loss, has_aux=True)(
            state.params, stats, microbatch
        )
        return (optax.tree.add(sums, (loss, gradients)), stats), None

    zeros = jnp.zeros(()), optax.tree.zeros_like(state.params)
    (sums, stats), _ = jax.lax.scan(accumulate_gradients, (zeros, state.stats), batch)
    loss, gradients = jax.lax.psum(sums, _DATA_AXIS)
    return loss, gradients, stats


def _update_state(
    config: Config,
    stage_budget: int,
    frozen: FrozenVariables,
    state: TrainState,
    batch: Batch,
    stop_flag: Bool[Array, "1 1"],
) -> tuple[TrainState, StepMetrics]:
    loss, gradients, stats = _compute_gradients(config, stage_budget, frozen, state, batch)
    stats = frozen.select("batch_stats", state.stats, stats)
    # Without the barrier, XLA duplicates each gradient's last operations in every consumer.
    gradients = jax.tree.map(jax.lax.optimization_barrier, gradients)
    learning_rate = compute_learning_rate(config, state.step)
    gradient_norm = compute_global_norm(gradients)
    direction, optimizer_state = make_optimizer(config.optimizer).update(
        gradients, state.optimizer, state.params
    )
    params = optax.tree.add_scale(state.params, -learning_rate, direction)
    # A zero gradient is not enough to freeze a parameter, because of weight decay.
    params = frozen.select("params", state.params, params)
    ema = state.average
    if (decay := config.optimizer.ema_decay) is not None:
        ema = optax.tree.add_scale(ema, 1 - decay, optax.tree.sub(params, ema))
        ema = frozen.select("params", state.average, ema)
    squared_bound = jnp.square(bound_updated_norm(config.optimizer, state.params, learning_rate))
    is_finite = jnp.isfinite(loss + gradient_norm + compute_global_norm(stats) + squared_bound)
    updated_state = TrainState(state.step, params, stats, optimizer_state, ema, state.skipped)
    state = optax.tree.where(is_finite, updated_state, state)
    state = state._replace(step=state.step + 1, skipped=state.skipped + ~is_finite)
    should_stop = jax.lax.psum(stop_flag.sum(), _DATA_AXIS) > 0
    metrics = StepMetrics(loss, gradient_norm, learning_rate, is_finite, state.skipped, should_stop)
    return state, metrics


def make_step(config: Config, mesh: Mesh, memory_limit: int | None = None) -> jax.stages.Wrapped:
    """Returns the jitted function `(state, batch, stop_flags) -> (state, StepMetrics)`.

    It donates `state`. `stop_flags` is a boolean array of shape (1, devices).

    Args:
        memory_limit: The bytes of one device, which determine how much is recomputed. Every
            process must pass the same value. The default is the limit of the mesh's first device.
    """
    if memory_limit is None:
        memory_limit = get_memory_limit(mesh.devices.flat[0])
    stage_budget, frozen = get_stage_budget(memory_limit), find_frozen_variables(config)

    def train_step(
        state: TrainState, batch: Batch, stop_flag: Bool[Array, "1 1"]
    ) -> tuple[TrainState, StepMetrics]:
        with jax.enable_x64(False):
            return _update_state(config, stage_budget, frozen, state, batch, stop_flag)

    # Each device runs the whole model on its own samples, so the kernels receive unsharded arrays
    # and the explicit psums are the only communication.
    batch_spec = get_batch_sharding(mesh).spec
    sharded_step = jax.shard_map(
        train_step,
        mesh=mesh,
        in_specs=(jax.P(), batch_spec, batch_spec),
        out_specs=jax.P(),
        check_vma=False,
    )
    return jax.jit(sharded_step, donate_argnums=0)
