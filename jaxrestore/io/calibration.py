"""Updates physical calibration (ImageJ, OME, GeoTIFF) to describe the output's pixels."""

import re
from xml.dom import minidom

import numpy as np
from jaxtyping import Float

from jaxrestore.io.geometry import Geometry
from jaxrestore.io.tiff_tags import Tags

_PIXEL_SCALE, _TIEPOINTS, _TRANSFORMATION, _INTERGRAPH_MATRIX = 33550, 33922, 34264, 33920
_GEO_KEYS, _RPC = 34735, 50844
_PIXEL_IS_POINT = [1025, 0, 1, 2]
"""The GeoKey entry that moves the raster's origin to the centre of its first pixel."""
_DOUBLE = 12
_PHOTOSHOP_RESOLUTION = re.compile(rb"(8BIM\x03\xed\0{5}\x10)(.{8})(.{8})", re.DOTALL)
"""Resource 1005: for each axis, a fixed-point resolution and its display units."""

type Affine = Float[np.ndarray, "3 3"]


def is_ome_xml(description: str) -> bool:
    """Returns whether a TIFF's ImageDescription is OME-XML."""
    return description.rstrip().endswith("OME>")


def _transform_imagej(description: str, geometry: Geometry) -> str:
    """The pixel size is in the resolution tags; the description has the units and the origin."""
    fields = dict(line.split("=", 1) for line in description.splitlines() if "=" in line)
    if fields.keys() & {"xorigin", "yorigin"}:
        origin = [float(fields.get(key, 0)) for key in ("xorigin", "yorigin")]
        x, y, _ = np.linalg.solve(geometry.get_output_to_stored_matrix(), [*origin, 1])
        fields |= {"xorigin": str(x), "yorigin": str(y)}
    if fields.keys() >= {"unit", "yunit"}:
        fields["unit"], fields["yunit"] = geometry.order_axes(fields["unit"], fields["yunit"])
    return "".join(f"{key}={value}\n" for key, value in fields.items())


def _transform_ome(description: str, geometry: Geometry) -> str:
    document = minidom.parseString(description)
    for pixels in document.getElementsByTagNameNS("*", "Pixels"):
        attributes = dict(zip(("SizeX", "SizeY"), map(str, geometry.output_size), strict=True))
        for stored_axis, axis in zip(geometry.order_axes("X", "Y"), "XY", strict=True):
            size = pixels.getAttribute(f"PhysicalSize{stored_axis}")
            unit = pixels.getAttribute(f"PhysicalSize{stored_axis}Unit")
            attributes[f"PhysicalSize{axis}"] = size and str(float(size) / geometry.scale)
            attributes[f"PhysicalSize{axis}Unit"] = unit
        for name, value in attributes.items():
            if value:
                pixels.setAttribute(name, value)
            elif pixels.hasAttribute(name):
                pixels.removeAttribute(name)
    for name in "ROI", "ROIRef":  # Their coordinates are the input's pixels.
        for element in document.getElementsByTagNameNS("*", name):
            if element.parentNode:
                element.parentNode.removeChild(element)
    return document.toxml("UTF-8").decode()


def transform_description(description: str, geometry: Geometry) -> str:
    """Returns an ImageDescription for the output. Only ImageJ's and OME's change."""
    if description.startswith("ImageJ="):
        return _transform_imagej(description, geometry)
    return _transform_ome(description, geometry) if is_ome_xml(description) else description


def get_ome_significant_bits(description: str) -> int | None:
    """Returns the sensor's bit depth, if `description` is OME-XML that declares it."""
    match = is_ome_xml(description) and re.search(r"SignificantBits=.(\d+)", description)
    return int(match[1]) if match else None


def _move_origin(matrix: Affine, offset: float) -> Affine:
    """Returns `matrix` for coordinates whose origin is `offset` pixels from the corner."""
    shift = np.array([[1, 0, offset], [0, 1, offset], [0, 0, 1]])
    return np.linalg.inv(shift) @ matrix @ shift


def _transform_rpc(coefficients: list[float], geometry: Geometry) -> list[float]:
    """The tag has (line, sample) offsets at 2 and scales at 7, then 40 coefficients for each."""
    to_output = np.linalg.inv(_move_origin(geometry.get_output_to_stored_matrix(), 0.5))
    result = list(coefficients)
    result[3], result[2], _ = to_output @ [coefficients[3], coefficients[2], 1]
    result[8], result[7], _ = to_output @ [coefficients[8], coefficients[7], 0]
    line, sample = geometry.order_axes(coefficients[12:52], coefficients[52:92])
    return result[:12] + line + sample


def transform_geotiff(tags: Tags, geometry: Geometry) -> Tags:
    """Returns `tags` with each output pixel at the map position of its part of the input."""
    values = {code: tag["data"] for code, tag in tags.items()}
    geo_keys = np.reshape(values.get(_GEO_KEYS, []), (-1, 4)).tolist()
    offset = 0.5 if _PIXEL_IS_POINT in geo_keys else 0
    to_stored = _move_origin(geometry.get_output_to_stored_matrix(), offset)
    updated: dict[int, np.ndarray] = {}
    tags = dict(tags)
    if values.keys() >= {_PIXEL_SCALE, _TIEPOINTS}:
        column, row, _, x, y, z = values[_TIEPOINTS][:6]
        x_step, y_step, z_step = values[_PIXEL_SCALE]
        to_map = np.array([[x_step, 0, x - column * x_step], [0, -y_step, y + row * y_step]])
        (a, b, x), (c, d, y) = to_map @ to_stored
        if geometry.orientation == 1:
            updated[_PIXEL_SCALE] = np.array([a, -d, z_step])
            updated[_TIEPOINTS] = np.array([0, 0, 0, x, y, z])
        else:
            del tags[_PIXEL_SCALE], tags[_TIEPOINTS]
            rows = [a, b, 0, x], [c, d, 0, y], [0, 0, z_step, z], [0, 0, 0, 1]
            updated[_TRANSFORMATION] = np.array(rows)
    elif _TIEPOINTS in values:  # Ground control points.
        points = updated[_TIEPOINTS] = np.reshape(values[_TIEPOINTS], (-1, 6)).astype(float)
        points[:, :2] = (points[:, :2] - to_stored[:2, 2]) @ np.linalg.inv(to_stored[:2, :2]).T
    elif _PIXEL_SCALE in values:
        *steps, z_step = values[_PIXEL_SCALE]
        x_step, y_step = geometry.order_axes(*(step / geometry.scale for step in steps))
        updated[_PIXEL_SCALE] = np.array([x_step, y_step, z_step])
    for code in values.keys() & {_TRANSFORMATION, _INTERGRAPH_MATRIX}:
        matrix = np.reshape(values[code][:16], (4, 4)).astype(float)
        matrix[:, [0, 1, 3]] = matrix[:, [0, 1, 3]] @ to_stored
        updated[code] = np.append(matrix, values[code][16:])
    if _RPC in values:
        updated[_RPC] = np.array(_transform_rpc(values[_RPC], geometry))
    return tags | {
        code: {"datatype": _DOUBLE, "data": array.astype(float).ravel().tolist()}
        for code, array in updated.items()
    }


def transform_photoshop_resources(resources: bytes, geometry: Geometry) -> bytes:
    """Returns `resources` with Photoshop's own copy of the resolution updated, if it has one."""

    def replace(match: re.Match[bytes]) -> bytes:
        axes = geometry.order_axes(match[2], match[3])
        return match[1] + b"".join(
            (int.from_bytes(axis[:4]) * geometry.scale).to_bytes(4) + axis[4:] for axis in axes
        )

    return _PHOTOSHOP_RESOLUTION.sub(replace, resources)


def transform_png_scale(chunk: bytes, geometry: Geometry) -> bytes:
    """Returns a PNG sCAL chunk, which is a unit and a pixel's width and height, for the output."""
    sizes = [str(float(size) / geometry.scale).encode() for size in chunk[1:].split(b"\0")]
    return chunk[:1] + b"\0".join(geometry.order_axes(*sizes))
