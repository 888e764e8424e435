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

_NAMED = "PNG, JPEG, WebP, GIF or BMP"
_DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SEND = "Send the file's bytes in base64, as in data:image/png;base64,iVBOR..."


def bytes_in(text: str) -> bytes:
    """What a data URL or bare base64 holds. It may have line breaks, the URL-safe alphabet, and no padding."""
    start = found.end() if (found := _DATA_URL.match(text)) else 0
    letters = text[start:].translate(_URL_SAFE).rstrip("=")
    try:
        return base64.b64decode(letters + "=" * (-len(letters) % 4), validate=True)
    except ValueError:
        if start:
            raise InputError(f"What follows the comma of the data URL is not base64. {_SEND}") from None
        raise InputError(
            f"It is neither a base64 data URL nor base64, and Seamline fetches no URL and reads no path. {_SEND}"
        ) from None


def opened(data: bytes) -> Image.Image:
    with _reading():
        return Image.open(io.BytesIO(data), formats=FORMATS)


def upright_rgb(image: Image.Image) -> Image.Image:
    """As a viewer shows it: turned as its EXIF says, and on white where it is transparent."""
    with _reading():
        image.load()
        turn = _turn(image)
        if image.mode.startswith("I"):
            image = _eight_bit(image)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("RGB")
        return image if turn is None else image.transpose(turn)


def _turn(image: Image.Image) -> Image.Transpose | None:
    with suppress(Exception):  # editors often leave EXIF broken, and viewers then pass it over
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _eight_bit(grey: Image.Image) -> Image.Image:
    """Pillow narrows 16-bit colour, but would clip 16-bit grey to almost pure white."""
    values = np.asarray(grey)
    narrow = (values.clip(0, 0xFFFF) >> 8).astype(np.uint8)
    narrow[values == grey.info.get("transparency", -1)] = 0xFF
    return Image.fromarray(narrow)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise InputError(f"Its bytes are not a {_NAMED} file. Send such a file itself, and not its path.") from None
    except Image.DecompressionBombError:
        raise InputError("It has more pixels than Pillow will open. Scale it down.") from None
    except Exception as error:  # Pillow's decoders raise nearly any kind
        raise InputError(f"It is damaged or cut short ({error}). Send the whole file.") from None
