"""Converts between video frames and unclipped float RGB.

swscale clips RGB to [0, 1], which would remove superwhite, sub-black and out-of-gamut values. It
therefore only resamples chroma here, and the colour matrix is applied in floating point.
"""

import dataclasses
import functools

import av
import cv2
import numpy as np
from av.video.reformatter import ColorRange, Interpolation, VideoReformatter
from jaxtyping import Float, UInt

from jaxrestore.imaging.types import FloatImage

# The code points of ITU-T H.273, which FFmpeg also uses.
_BT709, _UNSPECIFIED, _BT601_625, _BT601_525, _YCGCO, _BT2020 = 1, 2, 5, 6, 8, 9
_RESERVED_OR_UNSPECIFIED = (0, _UNSPECIFIED, 3)
_RED_AND_BLUE_WEIGHTS = {
    _BT709: (0.2126, 0.0722),
    4: (0.30, 0.11),  # FCC
    _BT601_625: (0.299, 0.114),
    _BT601_525: (0.299, 0.114),
    7: (0.212, 0.087),  # SMPTE 240M
    _BT2020: (0.2627, 0.0593),
}
_CHROMA_LEFT = 1
_INTERPOLATION = Interpolation.LANCZOS | Interpolation.ACCURATE_RND


@dataclasses.dataclass(frozen=True)
class PixelLayout:
    """The precision and planes of a pixel format."""

    bit_depth: int
    subsampling: str
    """One of "400" (gray), "420", "422" and "444"."""
    has_alpha: bool

    @classmethod
    def from_format(cls, pixel_format: av.VideoFormat) -> "PixelLayout":
        """Returns the smallest standard layout that holds `pixel_format`."""
        components = pixel_format.components
        bit_count = max(component.bits for component in components)
        bit_depth = next((depth for depth in (8, 10, 12) if bit_count <= depth), 16)
        if len(components) <= 2 and not pixel_format.has_palette:
            subsampling = "400"
        elif pixel_format.chroma_width(4) == 4:
            subsampling = "444"
        else:
            subsampling = "422" if pixel_format.chroma_height(4) == 4 else "420"
        return cls(bit_depth, subsampling, len(components) in (2, 4))

    @property
    def is_gray(self) -> bool:
        """Whether there is no chroma."""
        return self.subsampling == "400"

    @property
    def format_name(self) -> str:
        """The name of FFmpeg's planar format. Gray with alpha has none, so it is 4:4:4."""
        depth = f"{self.bit_depth}le" if self.bit_depth > 8 else ""
        if self.is_gray:
            return f"yuva444p{depth}" if self.has_alpha else f"gray{depth}"
        return f"{'yuva' if self.has_alpha else 'yuv'}{self.subsampling}p{depth}"


@dataclasses.dataclass(frozen=True)
class ColorTags:
    """A complete colour description. The field names are those of PyAV's frames."""

    colorspace: int
    color_range: int
    color_primaries: int
    color_trc: int

    def apply(self, target: av.VideoFrame | av.VideoCodecContext) -> None:
        """Sets these tags on `target`."""
        for name, value in vars(self).items():
            setattr(target, name, value)


def _is_rgb(pixel_format: av.VideoFormat) -> bool:
    return pixel_format.is_rgb or pixel_format.has_palette


def resolve_color_tags(frame: av.VideoFrame, width: int, height: int) -> ColorTags:
    """Returns the tags of `frame`, with the defaults of players where it has none.

    A video of `width` by `height` is BT.709 if it is HD, and BT.601 otherwise. An RGB frame gets
    the tags of the YCbCr that it is encoded as.
    """
    is_hd, is_rgb = width >= 1280 or height > 576, _is_rgb(frame.format)
    matrix, primaries, transfer = frame.colorspace, frame.color_primaries, frame.color_trc
    if is_rgb or matrix in _RESERVED_OR_UNSPECIFIED:
        matrix = _BT709 if is_hd or is_rgb else _BT601_625 if height == 576 else _BT601_525
        matrix = _BT2020 if primaries == _BT2020 else matrix
    if primaries in _RESERVED_OR_UNSPECIFIED:
        primaries = _BT2020 if matrix == _BT2020 else _BT709
        if not is_hd and matrix in (_BT601_625, _BT601_525):
            primaries = {576: _BT601_625, 480: _BT601_525, 486: _BT601_525}.get(height, _BT709)
    is_gray = PixelLayout.from_format(frame.format).is_gray
    default_range = ColorRange.JPEG if is_gray else ColorRange.MPEG
    color_range = ColorRange.MPEG if is_rgb else frame.color_range or default_range
    transfer = _BT709 if transfer in _RESERVED_OR_UNSPECIFIED else transfer
    return ColorTags(matrix, int(color_range), primaries, transfer)


def get_chroma_location(frame: av.VideoFrame) -> int:
    """Returns the chroma siting of `frame`, or the default of MPEG codecs if it has none."""
    return frame.chroma_location or _CHROMA_LEFT


@functools.cache
def _compute_quantization(
    tags: ColorTags, layout: PixelLayout
) -> tuple[Float[np.ndarray, "c c"], Float[np.ndarray, " c"]]:
    """Returns `matrix` and `offset` such that the samples are `matrix @ rgb + offset`."""
    matrix, offset = np.eye(4), np.zeros(4)
    if tags.colorspace == _YCGCO:
        matrix[:3, :3] = [[0.25, 0.5, 0.25], [-0.25, 0.5, -0.25], [0.5, 0, -0.5]]
    else:
        # Constant-luminance and ICtCp video has no matrix. BT.2020's is close, and invertible.
        red, blue = _RED_AND_BLUE_WEIGHTS.get(tags.colorspace, _RED_AND_BLUE_WEIGHTS[_BT2020])
        luma = np.array([red, 1 - red - blue, blue])
        blue_difference, red_difference = np.eye(3)[[2, 0]] - luma
        matrix[:3, :3] = [luma, blue_difference / (2 - 2 * blue), red_difference / (2 - 2 * red)]
    step, maximum = 2 ** (layout.bit_depth - 8), 2**layout.bit_depth - 1
    scales, offset[1:3] = np.full(4, maximum), 128 * step
    if tags.color_range != ColorRange.JPEG:
        scales[:3], offset[0] = np.array([219, 224, 224]) * step, 16 * step
    count = 3 + layout.has_alpha
    return (matrix * scales[:, None])[:count, :count], offset[:count]


def get_planes(frame: av.VideoFrame) -> list[UInt[np.ndarray, "_h _w"]]:
    """Returns views of the planes of `frame`, which must have a planar format."""
    dtype = np.dtype(np.uint16 if frame.format.components[0].bits > 8 else np.uint8)
    return [
        np.ndarray(
            (plane.height, plane.width),
            dtype,
            memoryview(plane),
            strides=(plane.line_size, dtype.itemsize),
        )
        for plane in frame.planes
    ]


class ColorConverter:
    """Converts frames in one direction, and caches the swscale context for that."""

    def __init__(self) -> None:
        self._reformatter = VideoReformatter()

    def _resample_chroma(self, frame: av.VideoFrame, layout: PixelLayout) -> av.VideoFrame:
        if frame.format.name == layout.format_name:
            return frame
        # With equal tags on both sides, swscale does not convert the range or the matrix.
        return self._reformatter.reformat(
            frame,
            format=layout.format_name,
            src_colorspace=_BT709,
            dst_colorspace=_BT709,
            src_color_range=ColorRange.JPEG,
            dst_color_range=ColorRange.JPEG,
            interpolation=_INTERPOLATION,
        )

    def convert_to_rgb(self, frame: av.VideoFrame, tags: ColorTags, has_alpha: bool) -> FloatImage:
        """Returns `frame`, described by `tags`, as RGB (RGBA if `has_alpha`) with white at 1."""
        source_layout = PixelLayout.from_format(frame.format)
        bit_depth = source_layout.bit_depth
        if _is_rgb(frame.format):
            names = ("rgb24", "rgba") if bit_depth == 8 else ("rgb48le", "rgba64le")
            pixels = self._reformatter.reformat(frame, format=names[has_alpha]).to_ndarray()
            return np.divide(pixels, 255 if bit_depth == 8 else 65535, dtype=np.float32)
        layout = PixelLayout(bit_depth, "444", has_alpha)
        matrix, offset = _compute_quantization(tags, layout)
        if source_layout.is_gray and not has_alpha:
            (luma,) = get_planes(self._resample_chroma(frame, source_layout))
            gray = np.subtract(luma, offset[0], dtype=np.float32) / np.float32(matrix[0].sum())
            return np.dstack([gray] * 3)
        frame.chroma_location = get_chroma_location(frame)
        planes = get_planes(self._resample_chroma(frame, layout))
        # The offset is subtracted first, so that neutral chroma gives exactly R == G == B.
        centered = [
            np.subtract(plane, value, dtype=np.float32)
            for plane, value in zip(planes, offset, strict=True)
        ]
        inverse = np.linalg.inv(matrix)
        inverse[:3, 0] = inverse[0, 0]
        return np.asarray(cv2.transform(cv2.merge(centered), inverse), np.float32)

    def convert_from_rgb(
        self, image: FloatImage, tags: ColorTags, layout: PixelLayout, chroma_location: int
    ) -> av.VideoFrame:
        """Returns the RGB or RGBA `image` as a frame with `tags`, `layout` and that siting."""
        full_layout = dataclasses.replace(layout, subsampling="444")
        matrix, offset = _compute_quantization(tags, full_layout)
        # Adding 0.5 makes the truncating cast below round to nearest.
        samples = cv2.transform(image, np.column_stack([matrix, offset + 0.5]))
        np.clip(samples, 0, 2**layout.bit_depth - 1, out=samples)
        if layout.is_gray and not layout.has_alpha:  # swscale would rescale 16-bit luma.
            full_layout, samples = layout, samples[..., 0]
        frame = av.VideoFrame(image.shape[1], len(image), full_layout.format_name)
        planes = get_planes(frame)
        for plane, values in zip(planes, cv2.split(samples.astype(planes[0].dtype)), strict=True):
            plane[:] = values
        frame.chroma_location = chroma_location
        frame = self._resample_chroma(frame, layout)
        tags.apply(frame)
        return frame
