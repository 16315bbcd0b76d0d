import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

from jaxrestore.analysis import device_time, measure
from jaxrestore.analysis.device_time import Event, KernelTime

HLO_TEXT = """
%fused_add (p: f32[4]) -> f32[4] {
  %p = f32[4]{0} parameter(0)
  ROOT %add.1 = f32[4]{0} add(%p, %p), metadata={op_name="jit(f)/Net/norm/add"}
}

ENTRY %main (x: f32[4]) -> f32[4] {
  %x = f32[4]{0} parameter(0)
  %loop_add_fusion.2 = f32[4]{0} fusion(%x), kind=kLoop, calls=%fused_add
  %while.1 = (s32[], f32[4]{0}) while(%x), body=%body, metadata={op_name="jit(f)/Net/while"}
  ROOT %gemm.3 = (f32[4]{0}, s8[8]{0}) custom-call(%x), metadata={op_name="jit(f)/Net/dense/dot"}
}
"""


def test_join_events_attributes_kernels_inside_and_outside_cuda_graphs():
    events = 2 * [
        Event("library_gemm", "gemm.3", 8),
        Event("loop_add_fusion_2", "command_buffer_1", 2),
        Event("loop_add_fusion_2", "loop_add_fusion.2", 3),
        Event("library_gemm", "command_buffer_1", 1),
        Event("while.1", "while.1", 100),
    ]
    assert device_time.join_events(events, HLO_TEXT, repeats=2) == [
        KernelTime("library_gemm", "gemm.3", "jit(f)/Net/dense/dot", 1, 8),
        KernelTime("loop_add_fusion_2", "loop_add_fusion.2", "jit(f)/Net/norm/add", 2, 5),
        KernelTime("library_gemm", "", "", 1, 1),
    ]


def test_read_events_uses_only_gpu_stream_lines():
    line = """lines { name: "%s" events {
        metadata_id: 1 duration_ps: 3000000 stats { metadata_id: 2 str_value: "gemm.3" } } }"""
    metadata = """event_metadata { key: 1 value { id: 1 name: "library_gemm" } }
        stat_metadata { key: 2 value { id: 2 name: "hlo_op" } }"""
    lines = line % "Stream #7(Compute)" + line % "XLA Ops"
    planes = (
        f'planes {{ name: "{name}" {lines} {metadata} }}' for name in ("/device:GPU:0", "/host:CPU")
    )
    trace = jax.profiler.ProfileData.from_text_proto("\n".join(planes))
    assert device_time.read_events(trace, "gpu") == [Event("library_gemm", "gemm.3", 3)]


@pytest.mark.parametrize(
    ("op_name", "expected"),
    [
        ("jit(f)/Net/Net.restore/up.body.0/conv", ("up.body.0", "forward")),
        (
            "jit(f)/jvp(Net)/while/body/closed_call/latent.*.advance/latent.*/mamba/mul",
            ("latent.*/mamba", "forward"),
        ),
        (
            "jit(f)/transpose(jvp(Net))/mamba/transpose(jvp(jit(scan)))/jit(_pad)/inner/pad",
            ("mamba/scan", "backward"),
        ),
        (
            "jit(f)/transpose(jvp(Net))/checkpoint/rematted_computation/norm/add;jit(f)/mul",
            ("norm", "recompute"),
        ),
        ("jit(f)/shard_map/jit(norm)/sqrt", (device_time.OUTSIDE_MODEL, "other")),
        ("", (device_time.UNATTRIBUTED, "other")),
    ],
)
def test_parse_op_name_returns_layer_and_phase(op_name, expected):
    assert device_time.parse_op_name(op_name) == expected


def test_format_table_groups_kernels_and_sums_remainder():
    times = {"fusion_1": 3000, "fusion.2": 3000, "gemm": 3000, "copy": 1000}
    rows = [KernelTime(kernel, "", "", 1, time) for kernel, time in times.items()]
    table = device_time.format_table(device_time.summarize_kernel_times(rows), "by_kernel", 1)
    assert [line.split() for line in table.splitlines()[1:]] == [
        ["6.000", "60.0", "2", "fusion"],
        ["4.000", "40.0", "2", "(2", "more)"],
    ]


class RematerializedNetwork(nn.Module):
    @nn.compact
    def __call__(self, x):
        def apply_block(module, x):
            return jnp.sin(nn.Dense(64, name="dense", parent=module)(x))

        return jnp.square(nn.remat(apply_block)(self, x)).sum()


def test_measure_device_time_finds_every_phase():
    network, x = RematerializedNetwork(), jnp.ones((64, 64))
    benchmark = measure.prepare_benchmark(
        jax.grad(network.apply), network.init(jax.random.key(0), x), x
    )
    summary = device_time.measure_device_time(benchmark.call, benchmark.compiled)
    phases = {row["phase"] for row in summary["by_layer"] if row["layer"].endswith("dense")}
    assert phases == {"forward", "recompute", "backward"}
    for table_name in ("by_kernel", "by_layer"):
        total = sum(row["microseconds"] for row in summary[table_name])
        assert total == pytest.approx(summary["microseconds"])
