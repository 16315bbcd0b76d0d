"""Runs ONNX models in ONNX Runtime."""

import onnx
import onnxruntime


def make_session(model):
    """Checks `model`, and returns a function from its input to its output."""
    onnx.checker.check_model(model, full_check=True)
    assert [opset.domain for opset in model.opset_import] == [""]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda x: session.run(["output"], {"input": x})[0]
