"""The reference implementation of a pixel program, which calls one op for each step."""

from jaxtyping import Array, Float

from jaxscan.backends.op import Implementation
from jaxscan.ops.convolution import conv3x3
from jaxscan.ops.linear import linear
from jaxscan.ops.norm.api import layer_norm
from jaxscan.ops.pixel_program.program import Program


def run_program(
    program: Program, implementation: Implementation
) -> Float[Array, "*pixels channels"]:
    """Returns the result of `program`, passing `implementation` to each op."""
    results: list[Array] = []
    for step in program.steps:
        sources = [results[i] for i in step.sources]
        arrays = [program.arrays[i] for i in step.arrays]
        match step.operation:
            case "input":
                y = arrays[0]
            case "cast":
                y = sources[0].astype(step.dtype)
            case "norm":
                x, *gate = sources
                y = layer_norm(
                    x, *arrays, *gate, epsilon=step.epsilon, implementation=implementation
                )
            case "linear":
                y = linear(sources[0], arrays[0], implementation=implementation)
            case "convolve":
                y = conv3x3(sources[0], arrays[0], implementation=implementation)
            case "add_bias":
                y = sources[0] + arrays[0]
            case "add":
                y = sources[0] + sources[1]
            case "multiply":
                y = sources[0] * sources[1]
        results.append(y)
    return results[-1]
