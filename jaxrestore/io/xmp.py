"""Updates an XMP packet, so that it describes the restored image."""

from fractions import Fraction
from typing import Any
from xml.dom import minidom

from jaxrestore.io.geometry import Geometry

_RDF = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"
_TIFF = "http://ns.adobe.com/tiff/1.0/"
_EXIF = "http://ns.adobe.com/exif/1.0/"
_PANORAMA = "http://ns.google.com/photos/1.0/panorama/"
_POINTER_PREFIXES = {
    "http://ns.google.com/photos/1.0/camera/": ("MicroVideo", "MotionPhoto"),
    "http://ns.google.com/photos/1.0/container/": ("",),
    "http://ns.google.com/photos/dd/1.0/device/": ("",),
    "http://ns.adobe.com/hdr-gain-map/1.0/": ("",),
    "http://ns.adobe.com/xmp/note/": ("HasExtendedXMP",),
}
"""By namespace, the prefixes of the properties that point to data outside the image."""
_RESOLUTIONS = (
    (_TIFF, "XResolution", "YResolution"),
    (_EXIF, "FocalPlaneXResolution", "FocalPlaneYResolution"),
)
_SIZES = (_TIFF, "ImageWidth", "ImageLength"), (_EXIF, "PixelXDimension", "PixelYDimension")

type PropertyName = tuple[str, str]


def _get_text_node(node: Any) -> Any:
    return node if isinstance(node, minidom.Attr) else node.firstChild


def _compute_new_values(
    values: dict[PropertyName, str], geometry: Geometry
) -> dict[PropertyName, object]:
    new_values: dict[PropertyName, object] = {(_TIFF, "Orientation"): 1}
    for namespace, *names in _SIZES:
        new_values |= zip([(namespace, name) for name in names], geometry.output_size, strict=True)
    for namespace, *names in _RESOLUTIONS:
        keys = [(namespace, name) for name in names]
        for key, source in zip(keys, geometry.order_axes(*keys), strict=True):
            if source in values:
                value = Fraction(values[source]) * geometry.scale
                new_values[key] = f"{value.numerator}/{value.denominator}"
    for (namespace, name), text in values.items():
        if namespace == _PANORAMA and name.endswith("Pixels"):
            new_values[namespace, name] = int(text) * geometry.scale
    return new_values


def transform_xmp(packet: bytes, geometry: Geometry, is_oriented: bool) -> bytes:
    """Returns `packet` for the output's geometry, without pointers to data that is dropped.

    `is_oriented` says that the decoder applied an orientation that `geometry` does not record.
    A packet that needs no change is returned byte for byte.
    """
    has_new_geometry = is_oriented or not geometry.is_identity
    namespaces = [*_POINTER_PREFIXES, *([_TIFF, _EXIF, _PANORAMA] if has_new_geometry else [])]
    if not any(namespace.encode() in packet for namespace in namespaces):
        return packet
    document = minidom.parseString(packet.strip(b"\0 \n"))
    text_nodes: dict[PropertyName, Any] = {}
    for description in document.getElementsByTagNameNS(_RDF, "Description"):
        elements = [node for node in description.childNodes if isinstance(node, minidom.Element)]
        nodes: list[Any] = [*description.attributes.values(), *elements]
        for node in nodes:
            namespace, name = node.namespaceURI or "", node.localName or ""
            if not name.startswith(_POINTER_PREFIXES.get(namespace, ())):
                text_nodes[namespace, name] = _get_text_node(node)
            elif isinstance(node, minidom.Attr):
                description.removeAttributeNode(node)
            else:
                description.removeChild(node)
    if has_new_geometry:
        values = {key: node.nodeValue for key, node in text_nodes.items() if node}
        for key, value in _compute_new_values(values, geometry).items():
            if key in values:
                text_nodes[key].nodeValue = str(value)
    return "\n".join(node.toxml() for node in document.childNodes).encode()
