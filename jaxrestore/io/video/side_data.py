"""Names the side data of streams and frames, and passes it to an encoder."""

import struct

import av
from av.bitstream import BitStreamFilterContext
from av.packet import PktSideDataT, packet_sidedata_type_from_literal
from av.stream import Disposition, Stream

CLOSED_CAPTIONS = "closed captions"
STEREO = "stereo 3D metadata"
CAMERA_METADATA = "AVCHD camera metadata (MDPM)"
PER_FRAME_SIDE_DATA = frozenset({CLOSED_CAPTIONS, CAMERA_METADATA, STEREO})
"""What the encoder copies from each frame."""

_NAMES = {
    "mastering_display_metadata": "HDR10 mastering display metadata",
    "content_light_level": "HDR10 content light level",
    "ambient_viewing_environment": "the HDR ambient viewing environment",
    "a53_cc": CLOSED_CAPTIONS,
    "afd": "the active format description",
    "icc_profile": "the ICC profile",
    "spherical": "spherical video metadata",
    "dynamic_hdr_vivid": "HDR Vivid dynamic metadata",
    "s12m_timecode": "per-frame timecodes",
    **dict.fromkeys(("stereo_3d", "stereo3d"), STEREO),
    **dict.fromkeys(("dynamic_hdr_plus", "dynamic_hdr10_plus"), "HDR10+ dynamic metadata"),
    **dict.fromkeys(("dovi_conf", "dovi_metadata", "dovi_rpu_buffer"), "Dolby Vision metadata"),
}
_IGNORED = (
    # These are applied to the pixels, or compared as the orientation or the timecode tag.
    *("frame_cropping", "display_matrix", "displaymatrix", "panscan", "gop_timecode"),
    # These describe the input's encoding.
    *("cpb_properties", "palette", "film_grain_params", "view_id", "sei_unregistered"),
)
_STATIC_TYPES: tuple[PktSideDataT, ...] = (
    *("mastering_display_metadata", "content_light_level", "ambient_viewing_environment"),
    *("spherical", "stereo_3d", "icc_profile"),
)
"""What a container stores for a stream, and stays valid when the pixels are restored."""


def _get_name(type_name: str) -> str:
    return _NAMES.get(type_name, f"{type_name} side data")


def list_stream_side_data(stream: Stream) -> set[str]:
    """Returns the names of the side data that the container stores for `stream`."""
    types = stream.cctx.coded_side_data if stream.cctx else {}
    return {_get_name(type_name) for type_name in types if type_name not in _IGNORED}


def list_frame_side_data(frame: av.VideoFrame) -> set[str]:
    """Returns the names of the side data of `frame`."""
    names = set()
    for side_data in frame.side_data[:]:
        type_name = side_data.type.name.lower()
        if type_name not in _IGNORED:
            names.add(_get_name(type_name))
        elif type_name == "sei_unregistered" and bytes(side_data)[16:20] == b"MDPM":
            names.add(CAMERA_METADATA)
    return names


def select_static_side_data(stream: av.VideoStream) -> list[PktSideDataT]:
    """Returns the types of the side data of `stream` that also describe its restored frames."""
    types = [name for name in stream.cctx.coded_side_data if name in _STATIC_TYPES]
    if stream.disposition & Disposition.multilayer:  # Only the base view of MV-HEVC is decoded.
        return [name for name in types if name != "stereo_3d"]
    return types


def copy_static_side_data(source: av.VideoStream, target: av.VideoStream) -> None:
    """Copies static side data from `source` to the encoder `target`, which has the same codec.

    PyAV has no setter for stream side data, but a bitstream filter copies it along with all other
    codec parameters. The caller must therefore configure `target` afterwards.
    """
    stale_types = source.cctx.coded_side_data.keys() - select_static_side_data(source)
    removals = [f"side_data={packet_sidedata_type_from_literal(name)}" for name in stale_types]
    BitStreamFilterContext(",".join(removals) or "null", source, target)
    encoder = target.cctx
    encoder.extradata, encoder.codec_tag = None, bytes(4)
    encoder.bit_rate = encoder.bits_per_raw_sample = encoder.reorder_depth = 0
    encoder.profile, encoder.level = None, -99  # AV_LEVEL_UNKNOWN


def format_hdr10_parameters(frame: av.VideoFrame) -> tuple[str | None, str | None]:
    """Returns the mastering display and content light level of `frame` in x264 and x265 syntax."""
    display = light_level = None
    if data := frame.side_data.get("MASTERING_DISPLAY_METADATA"):
        # AVMasteringDisplayMetadata: x and y of R, G, B and white, then min and max luminance.
        *terms, has_primaries, has_luminance = struct.unpack_from("22i", bytes(data))
        if has_primaries and has_luminance:
            values = [a / b for a, b in zip(terms[::2], terms[1::2], strict=True)]
            display = "G({2},{3})B({4},{5})R({0},{1})WP({6},{7})L({9},{8})".format(
                *(round(value * 50_000) for value in values[:8]),
                *(round(value * 10_000) for value in values[8:]),
            )
    if data := frame.side_data.get("CONTENT_LIGHT_LEVEL"):
        light_level = "{},{}".format(*struct.unpack_from("2I", bytes(data)))
    return display, light_level
