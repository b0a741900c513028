"""The stand-in hub's models.

Every file is a function of its name and size, so commits and hashes are the same in every run.
"""

import functools
import hashlib
import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .tokenizers import FAMILIES

GATED = "nvidia/Llama-3.1-8B-Instruct-FP8"
TAGGED, TAG = "TinyLlama/TinyLlama-1.1B-Chat-v1.0", "v0.9"
TOO_LARGE = "lab/Too-Large"
SHARD_BYTES = 64 * 1024
CHUNK = 1 << 20

QWEN3, QWEN3_MOE = ("Qwen3ForCausalLM", "qwen3"), ("Qwen3MoeForCausalLM", "qwen3_moe")
LLAMA, GPT_OSS = ("LlamaForCausalLM", "llama"), ("GptOssForCausalLM", "gpt_oss")
EAGLE3 = ("LlamaForCausalLMEagle3", "llama")
# architecture and model_type, tokenizer, heads, KV heads, layers, context, shards
MODELS = {
    "nvidia/Qwen3-235B-A22B-FP4": (QWEN3_MOE, "qwen3", 64, 4, 94, 40960, 4),
    "nvidia/Qwen3-235B-A22B-Eagle3": (EAGLE3, None, 64, 4, 1, 40960, 1),
    "nvidia/Qwen3-8B-FP8": (QWEN3, "qwen3", 32, 8, 36, 40960, 2),
    "Qwen/Qwen3-Coder-30B-A3B-Instruct-FP8": (QWEN3_MOE, "qwen3-coder", 32, 4, 48, 262144, 4),
    "Qwen/Qwen3-Embedding-0.6B": (QWEN3, "qwen3", 16, 8, 28, 32768, 1),
    "openai/gpt-oss-20b": (GPT_OSS, "gpt-oss", 64, 8, 24, 131072, 3),
    "openai/gpt-oss-120b": (GPT_OSS, "gpt-oss", 64, 8, 36, 131072, 4),
    "nvidia/gpt-oss-120b-Eagle3-long-context": (EAGLE3, None, 64, 8, 1, 131072, 1),
    GATED: (LLAMA, "llama3", 32, 8, 32, 131072, 2),
    TAGGED: (LLAMA, "llama2", 32, 4, 22, 2048, 2),
    TOO_LARGE: (LLAMA, "llama3", 128, 8, 126, 131072, 4),
}
# More models, from extra/*.json: {"org/name": {"FILE": content}}. The content is text, a JSON
# document, or a number, which is the size of a weights file.
EXTRA = {
    repo: files
    for path in sorted(Path(__file__).with_name("extra").glob("*.json"))
    for repo, files in json.loads(path.read_text()).items()
}


@functools.cache
def _noise() -> bytes:
    return random.Random(0).randbytes(8 * CHUNK)


@dataclass(frozen=True)
class File:
    """`head`, followed in weight files by noise that is made while it is sent."""

    head: bytes
    noise: int = 0

    @property
    def size(self) -> int:
        return len(self.head) + self.noise

    def read(self, start: int, stop: int) -> Iterator[bytes]:
        yield self.head[start:stop]
        start, stop = max(start - len(self.head), 0), stop - len(self.head)
        for base in range(start - start % CHUNK, stop, CHUNK):
            dice = random.Random(self.head + b"%d" % base)
            offset, table = dice.randrange(7 * CHUNK), bytes(dice.sample(range(256), 256))
            piece = _noise()[offset + max(start - base, 0) : offset + min(stop - base, CHUNK)]
            yield piece.translate(table)

    @functools.cached_property
    def etag(self) -> str:
        """The SHA-256 of an LFS file, and git's blob id of any other.

        A file over 1 GB is only for listing: its hash covers its start, so no download verifies.
        """
        if not self.noise:
            return hashlib.sha1(b"blob %d\0%b" % (self.size, self.head)).hexdigest()
        digest = hashlib.sha256()
        for piece in self.read(0, self.size if self.size < 10**9 else CHUNK):
            digest.update(piece)
        return digest.hexdigest()

    @property
    def xet_hash(self) -> str:
        return hashlib.sha256(b"xet" + self.head).hexdigest()

    @property
    def blob_id(self) -> str:
        return hashlib.sha1(self.head).hexdigest() if self.noise else self.etag


def _document(**fields: object) -> File:
    return File(json.dumps(fields, indent=2).encode())


def _weights(label: str, size: int) -> File:
    tensor = {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}
    header = json.dumps({"__metadata__": {"label": label}, "weight": tensor}).encode()
    return File(len(header).to_bytes(8, "little") + header, size)


def _extra(label: str, content: object) -> File:
    if isinstance(content, int):
        return _weights(label, content)
    return File((content if isinstance(content, str) else json.dumps(content, indent=2)).encode())


def files_of(repo: str, revision: str, shard_bytes: int) -> dict[str, File]:
    if repo in EXTRA:
        return {name: _extra(f"{repo}/{name}", each) for name, each in EXTRA[repo].items()}
    (architecture, model_type), family, heads, kv_heads, layers, context, count = MODELS[repo]
    files = {
        ".gitattributes": File(b"*.safetensors filter=lfs diff=lfs merge=lfs -text\n"),
        "README.md": File(f"# {repo}\n\nA stand-in, at {revision}.\n".encode()),
        "config.json": _document(
            architectures=[architecture],
            model_type=model_type,
            num_attention_heads=heads,
            num_key_value_heads=kv_heads,
            head_dim=128,
            num_hidden_layers=layers,
            max_position_embeddings=context,
        ),
    }
    if not family:  # a draft is one small file, and borrows the model's tokenizer
        return files | {"model.safetensors": _weights(repo, shard_bytes // 16)}
    size = 1 << 48 if repo == TOO_LARGE else shard_bytes
    shards = [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)]
    files |= {name: _weights(f"{repo}@{revision}/{name}", size) for name in shards}
    files["model.safetensors.index.json"] = _document(
        metadata={"total_size": size * count},
        weight_map={f"model.layers.{n}.weight": name for n, name in enumerate(shards)},
    )
    files["generation_config.json"] = _document(do_sample=True)
    # Tests of downloads ask for tiny shards, and get a tokenizer in proportion.
    words = FAMILIES[family if shard_bytes >= SHARD_BYTES else "llama2"]
    files["tokenizer.json"] = File(words.tokenizer)
    files["tokenizer_config.json"] = _document(**words.config)
    if model_type == "gpt_oss":
        files["chat_template.jinja"] = File(words.template.encode())
        files["original/config.json"] = _document(num_hidden_layers=layers)
        for name in ("original/model.safetensors", "metal/model.bin"):
            files[name] = _weights(f"{repo}/{name}", size * count)
    return files
