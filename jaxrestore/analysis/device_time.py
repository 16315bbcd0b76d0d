"""Measures device time by kernel and by layer, by joining profiler events to HLO metadata."""

import collections
import itertools
import re
import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

UNATTRIBUTED = "(unattributed)"
OUTSIDE_MODEL = "(outside the model)"

_COMPUTATION = re.compile(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%(\S+) = .*? ([a-z-]+)\((.*)$", re.MULTILINE)
_OP_NAME = re.compile(r'op_name="([^"]*)"')
_CONTROL_FLOW_OPCODES = ("while", "call", "conditional")
_TRANSFORMATION = re.compile(r"(?:transpose|jvp|vmap)\((.*)\)")
_STRUCTURAL_SCOPE = re.compile(
    r"|~|while|body|cond|branch_\d+_fun|(closed|core)_call|eval_jaxpr|shard_map|checkpoint|remat2?"
    r"|rematted_computation|custom_(jvp|vjp|vmap)\w*|.*->.*|jit\(.*\)"
)


class Event(NamedTuple):
    """One execution of a GPU kernel, a GPU memory operation or a CPU thunk."""

    kernel: str
    hlo_op: str
    microseconds: float


class Instruction(NamedTuple):
    """An HLO instruction. `op_name` is the JAX name stack of the operation that it came from."""

    opcode: str
    op_name: str


class KernelTime(NamedTuple):
    """The events of one kernel and HLO instruction, averaged over the program's executions."""

    kernel: str
    hlo_op: str
    """Empty if no instruction was identified."""
    op_name: str
    calls: float
    microseconds: float


def record_profile(call: Callable[[], Any], repeats: int) -> jax.profiler.ProfileData:
    """Profiles `repeats` executions of `call`, which must already be compiled and warmed up."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    options.enable_hlo_proto = False
    with tempfile.TemporaryDirectory() as directory:
        jax.profiler.start_trace(directory, profiler_options=options)
        try:
            for _ in range(repeats):
                jax.block_until_ready(call())
        finally:
            jax.profiler.stop_trace()
        (path,) = Path(directory).rglob("*.xplane.pb")
        return jax.profiler.ProfileData.from_serialized_xspace(path.read_bytes())


def read_events(profile: jax.profiler.ProfileData, platform: str) -> list[Event]:
    """Returns the events of the GPU streams if `platform` is "gpu", else XLA's CPU thunks."""
    on_gpu = platform == "gpu"
    lines = (
        line
        for plane in profile.planes
        if plane.name.startswith("/device:GPU" if on_gpu else "/host:CPU")
        for line in plane.lines
        # Any other line of a GPU plane is derived from the streams, and would be counted twice.
        if not on_gpu or line.name.startswith("Stream")
    )
    events = []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "builtin type", DeprecationWarning)  # From jaxlib.
        for event in itertools.chain.from_iterable(line.events for line in lines):
            hlo_op = str(dict(event.stats).get("hlo_op", ""))
            if on_gpu or hlo_op:
                events.append(Event(event.name, hlo_op, event.duration_ns / 1e3))
    return events


def parse_instructions(hlo_text: str) -> dict[str, Instruction]:
    """Indexes instructions by name. A fusion without an op_name gets the last one in its body."""
    bodies = dict(_COMPUTATION.findall(hlo_text))
    instructions = {}
    for name, opcode, attributes in _INSTRUCTION.findall(hlo_text):
        op_names = _OP_NAME.findall(attributes)
        if not op_names and (callee := re.search(r"\bcalls=%([\w.-]+)", attributes)):
            op_names = _OP_NAME.findall(bodies.get(callee[1], ""))
        instructions[name] = Instruction(opcode, op_names[-1] if op_names else "")
    return instructions


def join_events(events: Iterable[Event], hlo_text: str, repeats: int) -> list[KernelTime]:
    """Attributes events to HLO instructions. Returns rows in descending order of time.

    Inside a CUDA graph, `hlo_op` names the command buffer. A fusion is then identified by its
    kernel's name, which identical fusions share, and other kernels remain unattributed.
    """
    instructions = parse_instructions(hlo_text)
    by_kernel_name = {re.sub(r"[.-]", "_", name): name for name in instructions}
    durations = collections.defaultdict(list)
    for kernel, hlo_op, microseconds in events:
        is_control_flow = (
            hlo_op in instructions and instructions[hlo_op].opcode in _CONTROL_FLOW_OPCODES
        )
        if is_control_flow and kernel == hlo_op:
            continue  # This CPU thunk's duration includes the thunks of its body.
        if is_control_flow or hlo_op not in instructions or hlo_op.startswith("command_buffer"):
            hlo_op = by_kernel_name.get(kernel, "")
        durations[kernel, hlo_op].append(microseconds)
    rows = (
        KernelTime(
            kernel,
            hlo_op,
            instructions[hlo_op].op_name if hlo_op else "",
            len(values) / repeats,
            round(sum(values) / repeats, 3),
        )
        for (kernel, hlo_op), values in durations.items()
    )
    return sorted(rows, key=lambda row: -row.microseconds)


def _list_layer_scopes(op_name: str) -> list[str]:
    """Returns the module names, then the outermost public jitted function in the last module."""
    scopes: list[str] = []
    for scope in op_name.split("/")[:-1]:  # The last component is the primitive.
        while match := _TRANSFORMATION.fullmatch(scope):
            scope = match[1]
        if scopes and (function := re.fullmatch(r"jit\(([a-z]\w*)\)", scope)):
            scopes.append(function[1])
            break
        if not _STRUCTURAL_SCOPE.fullmatch(scope):
            scopes.append(scope)
    # Flax adds a scope named module.method for each method other than __call__.
    return [scope for scope in dict.fromkeys(scopes) if scope.rpartition(".")[0] not in scopes]


def parse_op_name(op_name: str) -> tuple[str, str]:
    """Returns the Flax module path and the phase: forward, recompute, backward or other."""
    op_name = op_name.partition(";")[0]  # XLA joins the names of merged instructions.
    scopes = _list_layer_scopes(op_name)
    if not scopes:
        return OUTSIDE_MODEL if op_name else UNATTRIBUTED, "other"
    layer = "/".join(scopes[1:] or scopes)
    if "rematted_computation" in op_name:
        return layer, "recompute"
    return layer, "backward" if "transpose(" in op_name else "forward"


def summarize_kernel_times(rows: Sequence[KernelTime]) -> dict[str, Any]:
    """Returns the total, and tables by kernel (without numeric suffixes) and by layer and phase."""

    def sum_by_key(get_key: Callable[[KernelTime], Mapping[str, str]]) -> list[dict[str, Any]]:
        groups = collections.defaultdict(list)
        for row in rows:
            groups[tuple(get_key(row).items())].append(row)
        table = (
            dict(key)
            | {
                "calls": round(sum(row.calls for row in group), 3),
                "microseconds": round(sum(row.microseconds for row in group), 3),
            }
            for key, group in groups.items()
        )
        return sorted(table, key=lambda entry: entry["microseconds"], reverse=True)

    return {
        "microseconds": round(sum(row.microseconds for row in rows), 3),
        "by_kernel": sum_by_key(lambda row: {"kernel": re.sub(r"([._]+\d+)+$", "", row.kernel)}),
        "by_layer": sum_by_key(
            lambda row: dict(zip(("layer", "phase"), parse_op_name(row.op_name), strict=True))
        ),
    }


def format_table(summary: Mapping[str, Any], table_name: str, row_limit: int = 20) -> str:
    """Formats the first `row_limit` rows of `summary[table_name]`, and the sum of the others."""
    table, total = summary[table_name], summary["microseconds"] or 1
    entries = [
        (row.get("kernel") or f"{row['layer']} [{row['phase']}]", row["calls"], row["microseconds"])
        for row in table
    ]
    if remainder := entries[row_limit:]:
        _, calls, times = zip(*remainder, strict=True)
        entries[row_limit:] = [(f"({len(remainder)} more)", sum(calls), sum(times))]
    lines = [f"{'ms':>9} {'%':>5} {'calls':>6}  {table_name.removeprefix('by_')}"]
    lines += [
        f"{time / 1e3:9.3f} {100 * time / total:5.1f} {calls:6.0f}  {name[:76]}"
        for name, calls, time in entries
    ]
    return "\n".join(lines)


def attribute_profile(
    profile: jax.profiler.ProfileData, compiled: jax.stages.Compiled, repeats: int
) -> list[KernelTime]:
    """Returns the rows for `repeats` executions of `compiled` on the default backend."""
    events = read_events(profile, jax.default_backend())  # noqa: TID251
    return join_events(events, compiled.as_text() or "", repeats)


def measure_device_time(
    call: Callable[[], Any], compiled: jax.stages.Compiled, repeats: int = 3
) -> dict[str, Any]:
    """Warms up and profiles `call`, which executes `compiled`. See `summarize_kernel_times`."""
    jax.block_until_ready(call())
    profile = record_profile(call, repeats)
    return summarize_kernel_times(attribute_profile(profile, compiled, repeats))
