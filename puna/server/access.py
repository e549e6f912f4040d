"""Who may use the server."""

import hashlib
import hmac
import re
from collections.abc import Mapping, Sequence

from puna.server.requests import RequestError

_LOOPBACK_HOST = re.compile(r"(localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?", re.IGNORECASE)


class Access:
    def __init__(self, keys: Sequence[str], loopback: bool) -> None:
        self._digests = [_digest(key.encode()) for key in keys]
        self._loopback = loopback

    def check(self, headers: Mapping[str, str]) -> None:
        if self._digests:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            given = _digest(key.strip().encode("latin-1"))
            matches = [hmac.compare_digest(given, digest) for digest in self._digests]
            if scheme.lower() != "bearer" or not any(matches):
                raise RequestError("the API key is missing or wrong; send Authorization: Bearer KEY", 401)
        # Any web page can make a browser send a request here, and can point a name of its own at loopback.
        elif "origin" in headers:
            raise RequestError("a server without an API key takes no requests from web pages", 403)
        elif self._loopback and not _LOOPBACK_HOST.fullmatch(headers.get("host", "localhost")):
            raise RequestError("a server without an API key answers only to localhost or 127.0.0.1", 403)


def _digest(key: bytes) -> bytes:
    """Keys are compared by their hashes, so that the time does not reveal their length either."""
    return hashlib.sha256(key).digest()
