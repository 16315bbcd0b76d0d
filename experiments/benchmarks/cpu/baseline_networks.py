"""Speed baselines: the architectures of FFDNet and VDSR with random weights, in ONNX Runtime."""

import itertools
import math

import numpy as np
import onnx
import onnxruntime
import psutil
from onnx import TensorProto, helper, numpy_helper

from experiments.benchmarks.cpu.common import Call

_KERNEL_SIZE = 3
_OPSET_VERSION, _IR_VERSION = 17, 8
_INPUT_NAME = "x0"


def build_ffdnet(height: int, width: int) -> Call:
    """Returns a forward pass of FFDNet for an output of `height` x `width`.

    It has twelve convolutions at half size. The 13 input channels are the unshuffled RGB pixels
    and a map of the noise level.
    """
    return _build_network((13, *[96] * 11, 12), height // 2, width // 2, upscale_factor=2)


def build_vdsr(height: int, width: int) -> Call:
    """Returns a forward pass of VDSR: twenty convolutions on luma of `height` x `width`."""
    return _build_network((1, *[64] * 19, 1), height, width, upscale_factor=1)


BASELINE_BUILDERS = {"ffdnet": build_ffdnet, "vdsr": build_vdsr}


def _make_model(
    channel_counts: tuple[int, ...], input_shape: tuple[int, ...], upscale_factor: int
) -> onnx.ModelProto:
    """Returns a stack of convolutions with ReLUs between them, and a pixel shuffle at its end."""
    rng = np.random.default_rng(0)
    nodes, weights = [], []
    for index, (in_channels, out_channels) in enumerate(itertools.pairwise(channel_counts)):
        he_deviation = math.sqrt(2 / (_KERNEL_SIZE**2 * in_channels))
        kernel_shape = (out_channels, in_channels, _KERNEL_SIZE, _KERNEL_SIZE)
        parameters = {
            f"kernel{index}": rng.normal(0, he_deviation, kernel_shape).astype(np.float32),
            f"bias{index}": np.zeros(out_channels, np.float32),
        }
        weights += [numpy_helper.from_array(array, name) for name, array in parameters.items()]
        nodes += [
            helper.make_node("Conv", [f"x{index}", *parameters], [f"y{index}"], pads=[1] * 4),
            helper.make_node("Relu", [f"y{index}"], [f"x{index + 1}"]),
        ]
    last_relu = nodes.pop()
    nodes.append(
        helper.make_node("DepthToSpace", last_relu.input, ["output"], blocksize=upscale_factor)
    )
    graph_input = helper.make_tensor_value_info(_INPUT_NAME, TensorProto.FLOAT, input_shape)
    graph_output = helper.make_tensor_value_info("output", TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "baseline", [graph_input], [graph_output], weights)
    opset = helper.make_opsetid("", _OPSET_VERSION)
    return helper.make_model(graph, opset_imports=[opset], ir_version=_IR_VERSION)


def _build_network(
    channel_counts: tuple[int, ...], height: int, width: int, upscale_factor: int
) -> Call:
    image = np.random.default_rng(0).random((1, channel_counts[0], height, width), np.float32)
    model = _make_model(channel_counts, image.shape, upscale_factor)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(psutil.Process().cpu_affinity())
    # Otherwise its idle threads busy-wait during the start of the next timed call.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda: session.run(None, {_INPUT_NAME: image})
