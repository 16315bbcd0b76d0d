"""The chains as tensor-core kernels, with one launch for each op and pass.

A warp runs every layer on 16 pixels in registers; `backends/gpu/tensor_cores.py` describes the
thread and memory layouts. The backward kernels recompute the chain. They write the gradients of the
activations, and both operands of each weight gradient's matmul. XLA computes those matmuls, whose
accumulators would not fit in registers. Every sum has a fixed order.
"""
