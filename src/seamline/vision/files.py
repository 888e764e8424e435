"""Images as people send them. Opening one reads its header alone, so that its size is known before it is decoded."""

import base64
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from seamline.errors import InputError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")  # Pillow knows forty more, and runs another program for some

_FORMAT_NAMES = "PNG, JPEG, WebP, GIF or BMP"
_DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
_TO_STANDARD_BASE64 = str.maketrans("-_", "+/", " \t\r\n")
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_REMEDY = "Send the file's bytes in base64, as in data:image/png;base64,iVBOR..."


def decode_base64(text: str) -> bytes:
    """What a data URL or bare base64 holds. It may have line breaks, the URL-safe alphabet, and no padding."""
    data_url = _DATA_URL.match(text)
    encoded = text[data_url.end() :] if data_url else text
    unpadded = encoded.translate(_TO_STANDARD_BASE64).rstrip("=")
    padding = "=" * (-len(unpadded) % 4)
    try:
        return base64.b64decode(unpadded + padding, validate=True)
    except ValueError:
        if data_url:
            raise InputError(f"What follows the comma of the data URL is not base64. {_REMEDY}") from None
        raise InputError(
            f"It is neither a base64 data URL nor base64, and Seamline fetches no URL and reads no path. {_REMEDY}"
        ) from None


def open_image(data: bytes) -> Image.Image:
    """Read the header alone."""
    with _explain_failures():
        return Image.open(io.BytesIO(data), formats=FORMATS)


def upright_rgb(image: Image.Image) -> Image.Image:
    """Decode an image as a viewer shows it: turned as its EXIF says, and on white where it is transparent."""
    with _explain_failures():
        image.load()
        transpose = _exif_transpose(image)
        if image.mode.startswith("I"):
            image = _to_eight_bits(image)
        if image.has_transparency_data:
            background = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(background, image.convert("RGBA"))
        image = image.convert("RGB")
        return image if transpose is None else image.transpose(transpose)


def _exif_transpose(image: Image.Image) -> Image.Transpose | None:
    with suppress(Exception):  # editors often leave EXIF broken, and viewers then pass it over
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        return _TRANSPOSE_BY_ORIENTATION.get(orientation)
    return None


def _to_eight_bits(grey: Image.Image) -> Image.Image:
    """Pillow narrows 16-bit colour, but would clip 16-bit grey to almost pure white."""
    values = np.asarray(grey)
    narrow = (values.clip(0, 0xFFFF) >> 8).astype(np.uint8)
    narrow[values == grey.info.get("transparency", -1)] = 0xFF
    return Image.fromarray(narrow)


@contextmanager
def _explain_failures() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise InputError(
            f"Its bytes are not a {_FORMAT_NAMES} file. Send such a file itself, and not its path."
        ) from None
    except Image.DecompressionBombError:
        raise InputError("It has more pixels than Pillow will open. Scale it down.") from None
    except Exception as error:  # Pillow's decoders raise nearly any kind
        raise InputError(f"It is damaged or cut short ({error}). Send the whole file.") from None
