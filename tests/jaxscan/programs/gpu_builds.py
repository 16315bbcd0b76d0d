"""Functions that compile for a GPU that is not installed. `run_for_target` calls them."""

import itertools
import logging.handlers
import re
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp

import jaxscan
from experiments.benchmarks.disassembly import compile_and_dump
from jaxrestore import models
from jaxrestore.analysis import measure
from jaxrestore.config import load_config
from jaxscan.backends import selfcheck
from jaxscan.backends.gpu import interpreter, launcher, mosaic
from jaxscan.backends.gpu.ptx import translate_launch
from jaxscan.backends.op import make_float32_spec
from tests.jaxscan.assertions import get_gpu_kernel
from tests.jaxscan.problems import PROBLEMS
from tests.jaxscan.ptx_executor import replace_program_with_ptx
from tests.jaxscan.sass import list_scan_launches, record_launches

_serial_numbers = itertools.count()


def _make_mesh(gpus):
    return jax.sharding.Mesh(gpus, ("data",))


def _replicate_specs(specs, gpus):
    sharding = jax.NamedSharding(_make_mesh(gpus), jax.P())
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), specs)


def _compile_launch(gpus, launch):
    """Compiles `launch` to machine code with Mosaic, and returns its PTX."""
    # Mosaic does not dump a kernel that it has already compiled under the same name.
    launch.program.__name__ += f"_{next(_serial_numbers)}"

    def run_launch(*arrays):
        inputs = dict(zip(launch.inputs, arrays, strict=True))
        return mosaic.run_launch(launch._replace(inputs=inputs))

    specs = _replicate_specs(list(launch.inputs.values()), gpus)
    (ptx,) = compile_and_dump(jax.jit(run_launch).lower(*specs))[1]
    return ptx


def compile_scan_kernels(gpus, sizes, fused):
    """Returns the PTX of each launch of a scan's forward and backward passes."""
    return [_compile_launch(gpus, launch) for launch in list_scan_launches(sizes, fused)]


def verify_compiled_problem(gpus, name):
    """Returns the result of a self-check that executes the compiled PTX, and the launch count."""
    op, specs, _ = PROBLEMS[name]
    kernel, specs = get_gpu_kernel(op, specs).make_test_problem(specs)
    launches, run_interpreted = [], interpreter.run_launch

    def run_compiled(launch):
        with ThreadPoolExecutor(1) as executor:  # Compile outside the caller's trace.
            ptx = executor.submit(_compile_launch, gpus, launch).result()
        launches.append(launch)
        return run_interpreted(replace_program_with_ptx(launch, ptx))

    with mock.patch.object(interpreter, "run_launch", run_compiled), launcher.interpret_mode():
        failure = selfcheck.verify_kernel(
            op, kernel, specs, jax.devices()[0], not kernel.forward_only
        )
    return failure, len(launches)


def compile_sliced_operands(gpus):
    """Returns the HLO of a program whose kernels read slices, and write into a larger array."""

    def compute_loss(u, A, B, buffer):
        y = jaxscan.selective_scan(u[:, 1:], u[:, 1:], A, B[:, 1:], B[:, 1:])
        normed = jaxscan.layer_norm(u[0, 1:], A[:, 0], A[:, 1], implementation="pallas")
        return normed.sum(), jax.lax.dynamic_update_slice(buffer, y, (0, 1, 0))

    shapes = (1, 197, 192), (192, 16), (1, 197, 1, 16), (1, 197, 192)
    specs = _replicate_specs([make_float32_spec(*shape) for shape in shapes], gpus)
    return jax.jit(jax.value_and_grad(compute_loss, has_aux=True)).lower(*specs).compile().as_text()


def _lower_training_gradient(gpus, precision):
    """Lowers the gradient of an EAMamba with one block, on a training batch."""
    changes = {"model.depths": (1, 0), "model.refinement": 0, "compute.precision": precision}
    config = load_config("sidd").changed(changes)
    network = models.build(config.model, config.compute)

    def compute_loss(variables, images):
        keys = jax.random.split(jax.random.key(0), len(images))
        return network.apply(variables, images, models.Training(keys, jnp.ones(len(images)))).sum()

    specs = network.get_variable_shapes(), make_float32_spec(8, 128, 128, 3)
    return jax.jit(jax.value_and_grad(compute_loss)).lower(*_replicate_specs(specs, gpus))


def compile_bfloat16_training_kernels(gpus):
    """Compiles a bfloat16 step's distinct launches. Returns all their names and output dtypes."""
    with record_launches() as launches:
        _lower_training_gradient(gpus, "bfloat16")
    signatures = [
        (launch.program.__name__, [spec.dtype.name for spec in launch.outputs.values()])
        for launch in launches
    ]
    for launch in {translate_launch(launch): launch for launch in launches}.values():
        _compile_launch(gpus, launch)
    return signatures


def compile_with_log(gpus):
    """Lowers a network's gradient and compiles a scan. Returns their text, and jaxscan's log."""
    handler = logging.handlers.BufferingHandler(capacity=100)
    logger = logging.getLogger("jaxscan")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    network_text = _lower_training_gradient(gpus, "tf32").as_text()
    shapes = (1, 4, 8), (1, 4, 8), (8, 2), (1, 4, 1, 2), (1, 4, 1, 2)
    specs = _replicate_specs([make_float32_spec(*shape) for shape in shapes], gpus)
    scan_text = jaxscan.selective_scan.lower(*specs).compile().as_text()
    return network_text + scan_text, [record.getMessage() for record in handler.buffer]


def compile_data_parallel_step(gpus):
    """Returns the HLO and the peak bytes of a training step of EAMamba's first level.

    That level has the largest activations. Compiling the others would take minutes.
    """
    config = load_config("sidd").changed({"model.depths": (2, 0), "model.refinement": 0})
    compiled = measure.compile_step(config, config.stages[0], gpus)
    return compiled.as_text(), measure.get_peak_bytes(compiled)


def lower_vmap_in_shard_map(gpus):
    """Returns the kernel names in a network's gradient under vmap, inside a checked shard_map."""
    config = models.EAMambaSRConfig(width=32, depths=(1,), scale=2, block=models.Block(states=2))
    network = models.build(config)

    def compute_loss(variables, images):
        outputs = jax.vmap(network.apply, (None, 0))(variables, images)
        return jax.lax.psum(outputs.sum(), "data")

    sharded = jax.shard_map(
        compute_loss, mesh=_make_mesh(gpus), in_specs=(jax.P(), jax.P("data")), out_specs=jax.P()
    )
    specs = network.get_variable_shapes(), make_float32_spec(4, 1, 256, 256, 3)
    lowered = jax.jit(jax.grad(sharded)).lower(*_replicate_specs(specs, gpus))
    return set(re.findall(r"\w+_(?:backward|gradient)", lowered.as_text(debug_info=True)))
