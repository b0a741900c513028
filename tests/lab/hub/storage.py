"""Where large files come from: the CDN's bridge for plain HTTP, and Xet's service for `hf_xet`.

It is another origin than the hub, and refuses a hub token.
"""

import hashlib
from urllib.parse import urlsplit

from .handler import Handler
from .models import File
from .state import Refusal

XET_TOKEN = "xet_labtoken"
CHUNK = 64 * 1024
XORB = 256 * CHUNK  # a file is stored as xorbs, each a series of chunks with 8-byte headers


class Storage(Handler):
    def route(self) -> None:
        if self.token not in ("", XET_TOKEN):
            raise Refusal(400, "", "Only one auth mechanism allowed")
        match urlsplit(self.path).path.split("/")[1:]:
            case ["xet-bridge", name]:  # its ETag is the Xet hash, which is not the SHA-256
                if urlsplit(self.path).query != f"signature={self.hub.signature}":
                    raise Refusal(403, "", "Request has expired")
                self.send_file(self._file(name), {"ETag": f'"{name}"'})
            case ["v1", "reconstructions", name] if self.token:
                self.send_json(self._reconstruction(self._file(name)))
            case ["xorbs", name, base]:
                self.send_file(_xorb(self._file(name), int(base)), {})
            case _:
                raise Refusal(404, "", "Not found")

    def _file(self, xet_hash: str) -> File:
        if xet_hash not in self.hub.by_xet_hash:
            raise Refusal(403, "", "Access Denied")
        return self.hub.by_xet_hash[xet_hash]

    def _reconstruction(self, file: File) -> dict[str, object]:
        start, stop = self.wanted_range(file.size) or (0, file.size)
        terms, sources = [], {}
        for base in range(start - start % XORB, stop, XORB):
            size = min(XORB, file.size - base)
            count = -(-size // CHUNK)
            name = hashlib.sha256(b"%b %d" % (file.head, base)).hexdigest()
            chunks = {"start": 0, "end": count}
            terms.append({"hash": name, "unpacked_length": size, "range": chunks})
            url = f"{self.origin(self.server.server_port)}/xorbs/{file.xet_hash}/{base}"
            stored = {"start": 0, "end": size + 8 * count - 1}
            sources[name] = [{"range": chunks, "url": url, "url_range": stored}]
        return {"offset_into_first_range": start % XORB, "terms": terms, "fetch_info": sources}


def _xorb(file: File, base: int) -> File:
    data = b"".join(file.read(base, min(base + XORB, file.size)))
    chunks = (data[at : at + CHUNK] for at in range(0, len(data), CHUNK))
    # A version and the stored size; then "not compressed" and the real size.
    return File(b"".join((b"\0" + len(each).to_bytes(3, "little")) * 2 + each for each in chunks))
