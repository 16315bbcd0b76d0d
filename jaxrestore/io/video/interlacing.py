"""Expands each field of an interlaced frame to a full frame, and interlaces the results again.

A model thus never sees combing, and the output has the input's frame rate and field order.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator

import av
from av.filter import Graph

from jaxrestore.io.video.color import get_planes


@dataclasses.dataclass(frozen=True)
class ProgressiveFrame:
    """A progressive frame, or one field of an interlaced frame at full height."""

    frame: av.VideoFrame
    source: av.VideoFrame
    """The decoded frame that it is made from."""
    field_parity: int | None = None
    """0 for the top field, 1 for the bottom field and None for a progressive `source`."""


def _build_graph(template: av.VideoFrame, filter_name: str, arguments: str) -> Graph:
    graph = Graph()
    source = graph.add_buffer(template, time_base=template.time_base)
    graph.link_nodes(source, graph.add(filter_name, arguments), graph.add("buffersink"))
    graph.configure()
    return graph


def _filter_frame(graph: Graph, frame: av.VideoFrame | None) -> list[av.VideoFrame]:
    graph.vpush(frame)
    outputs = []
    while True:
        try:
            outputs.append(graph.vpull())
        except (av.BlockingIOError, av.EOFError):
            return outputs


def is_top_field_first(frame: av.VideoFrame) -> bool:
    """Returns the field order flag of the interlaced `frame`, for which PyAV has no attribute."""
    return bool(_filter_frame(_build_graph(frame, "select", "eq(interlace_type,TOPFIRST)"), frame))


def _deinterlace(frames: Iterator[av.VideoFrame]) -> Iterator[ProgressiveFrame]:
    first_frame = next(frames)
    parities = (0, 1) if is_top_field_first(first_frame) else (1, 0)
    graph = _build_graph(first_frame, "bwdif", f"mode=send_field:parity={parities[0]}")
    pending: collections.deque[tuple[av.VideoFrame, int]] = collections.deque()
    for frame in itertools.chain([first_frame], frames, [None]):
        if frame is not None:
            pending.extend((frame, parity) for parity in parities)
        for output in _filter_frame(graph, frame):
            yield ProgressiveFrame(output, *pending.popleft())


def split_fields(frames: Iterable[av.VideoFrame]) -> Iterator[ProgressiveFrame]:
    """Yields each progressive one of `frames`, and both fields of each interlaced one."""
    for (is_interlaced, *_), group in itertools.groupby(
        frames, lambda frame: (frame.interlaced_frame, frame.width, frame.height, frame.format.name)
    ):
        if is_interlaced:
            yield from _deinterlace(group)
        else:
            yield from (ProgressiveFrame(frame, frame) for frame in group)


def copy_field(source: av.VideoFrame, target: av.VideoFrame, parity: int) -> None:
    """Copies the even (`parity` 0) or odd rows of the planar frame `source` into `target`."""
    for source_plane, target_plane in zip(get_planes(source), get_planes(target), strict=True):
        target_plane[parity::2] = source_plane[parity::2]
