"""Selects the metadata tags that describe a video's content rather than its encoding."""

from collections.abc import Mapping

from av.container import InputContainer

_ENCODING_TAGS = (
    *("major_brand", "minor_version", "compatible_brands", "encoder", "vendor_id", "alpha_mode"),
    # Matroska's stream statistics.
    *("duration", "bps", "number_of_frames", "number_of_bytes"),
)


def select_content_tags(tags: Mapping[str, str]) -> dict[str, str]:
    """Returns `tags` without those that the muxer generates or that re-encoding makes false."""
    return {
        key: value
        for key, value in tags.items()
        if key.lower().removesuffix("-eng") not in _ENCODING_TAGS
        and not key.startswith("_STATISTICS_")
    }


def find_timecode(container: InputContainer) -> str | None:
    """Returns the start timecode from the tags of `container` or of any of its streams."""
    for tags in (*(stream.metadata for stream in container.streams), container.metadata):
        if timecode := tags.get("timecode") or tags.get("TIMECODE"):
            return timecode
    return None


def find_missing_tags(
    input_tags: Mapping[str, str], output_tags: Mapping[str, str]
) -> dict[str, str]:
    """Returns the content tags among `input_tags` that `output_tags` lacks or has changed."""

    def normalize_key(key: str) -> str:
        # Matroska stores keys in upper case with underscores, and MP4 stores titles as "name".
        key = key.lower().replace(" ", "_").removesuffix("-eng")
        return "title" if key == "name" else key

    written = {(normalize_key(key), value) for key, value in output_tags.items()}
    return {
        key: value
        for key, value in select_content_tags(input_tags).items()
        if value and (normalize_key(key), value) not in written
    }
