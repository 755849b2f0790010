"""Get the image that a record names: from a file, from the record itself or, on request, from a URL."""

import base64
import re
import time
from urllib.parse import unquote, urlsplit

from visgain.data.image_paths import ImageLocator
from visgain.data.images import MAX_FILE_BYTES, TOO_LARGE, ImageFile, read_image, read_image_file
from visgain.data.layouts import Picture
from visgain.errors import BadRecord, without_secrets

DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
REMOTE = re.compile(r"\s*(?!file://)(?:\w+::)*[a-z][\w+.-]+:/", re.IGNORECASE)
FETCH_SECONDS = 60
MAX_URL_LENGTH = 16_384


def is_embedded(picture: Picture) -> bool:
    return isinstance(picture, bytes) or bool(DATA_URL.match(picture))


def file_name(picture: Picture) -> str | None:
    return None if is_embedded(picture) or REMOTE.match(str(picture)) else str(picture).removeprefix("file://")


def load_picture(picture: Picture, locator: ImageLocator, fetch: bool) -> tuple[ImageFile, bool]:
    """The image, and whether a file with another suffix had to stand in."""
    if isinstance(picture, bytes):
        return read_image(picture, "the record's bytes"), False
    if start := DATA_URL.match(picture):
        try:
            data = base64.b64decode(unquote(picture[start.end() :]) + "==", altchars=b"-_")
        except ValueError:
            raise BadRecord("unreadable image: a data URL is not base64") from None
        return read_image(data, "a data URL"), False
    if REMOTE.match(picture):
        if len(picture) > MAX_URL_LENGTH:
            raise BadRecord(f"bad image field: a URL of more than {MAX_URL_LENGTH:,} characters")
        shown = without_secrets(re.sub(r"\s", "", picture)).partition("#")[0][:200]
        if not picture.lower().startswith(("http://", "https://")):
            raise BadRecord(f"remote image: {shown}: only HTTP can be fetched, so copy it to a local directory")
        if not fetch:
            raise BadRecord(f"remote image: {shown}: allow downloads with --fetch-images (ingest.fetch_images)")
        return read_image(download(picture, shown), shown), False
    path, renamed = locator.find_image(str(file_name(picture)))
    return read_image_file(path), renamed


def download(url: str, shown: str) -> bytes:
    import requests
    from urllib3 import Retry

    retries = Retry(3, backoff_factor=0.5, status_forcelist=(429, 500, 502, 503, 504), respect_retry_after_header=False)
    data, deadline = bytearray(), time.monotonic() + 10 * FETCH_SECONDS
    try:
        with requests.Session() as session:
            session.mount(f"{urlsplit(url).scheme}://", requests.adapters.HTTPAdapter(max_retries=retries))
            with session.get(url, stream=True, timeout=FETCH_SECONDS) as response:
                if not response.ok:
                    raise BadRecord(f"image download failed: {shown}: HTTP {response.status_code}")
                for block in response.iter_content(1 << 16):
                    data += block
                    if len(data) > MAX_FILE_BYTES:
                        raise BadRecord(f"unreadable image: {shown}: {TOO_LARGE}")
                    if time.monotonic() > deadline:
                        raise requests.Timeout
    except (requests.RequestException, ValueError) as error:  # their messages quote the whole URL
        raise BadRecord(f"image download failed: {shown}: {type(error).__name__}") from None
    return bytes(data)
