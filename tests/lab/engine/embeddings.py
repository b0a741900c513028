"""POST /v1/embeddings, which only `trtllm-serve embeddings` has. A vector counts the words."""

import base64
import math
import re
import struct
import zlib

from . import protocol
from .executor import Executor, Generation
from .host import Json
from .server import Refusal

WIDTH = 1024


async def create(executor: Executor, body: object) -> Json:
    request = protocol.validate(executor, "embed", body, "model", "input")
    if request.get("dimensions") is not None:
        raise Refusal("`dimensions` is only supported by Matryoshka-trained text-embedding models")
    inputs = request["input"]
    if isinstance(inputs, str) or (inputs and isinstance(inputs[0], int)):
        inputs = [inputs]
    if not inputs:
        raise Refusal("`input` must not be empty.")
    lengths = [executor.tokenizer.count(i) if isinstance(i, str) else len(i) for i in inputs]
    most = min(executor.context, executor.arguments.values["max_num_tokens"])
    if max(lengths) > most:
        raise Refusal(f"Input length {max(lengths)} exceeds the maximum of {most} tokens.")
    if executor.admit(0):
        async for _ in executor.run(Generation(request, 0, [""], "stop", measured=False)):
            pass
    packed = request.get("encoding_format") == "base64"
    data = [
        {"index": index, "object": "embedding", "embedding": _vector(str(each), packed)}
        for index, each in enumerate(inputs)
    ]
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(lengths))
    return protocol.envelope(request, "embd", "list") | {"data": data, "usage": usage}


def _vector(text: str, packed: bool) -> list[float] | str:
    values = [0.001] * WIDTH
    for word in re.findall(r"\w+", text.lower()):
        values[zlib.crc32(word.encode()) % WIDTH] += 1
    length = math.hypot(*values)
    values = [each / length for each in values]
    return base64.b64encode(struct.pack(f"<{WIDTH}f", *values)).decode() if packed else values
