"""Answers chat requests with SmolLM2, on a unix socket: python -m lab.demo_model FOLDER SOCKET

The forward pass is written out in NumPy, since PyTorch's default wheels bring gigabytes of CUDA.
"""

import json
import socketserver
import sys
from collections.abc import Iterator, Mapping, Sequence
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import safetensors
from tokenizers import Tokenizer

Array = npt.NDArray[np.float32]
Past = dict[str, tuple[Array, Array]]  # each layer's keys and values so far
SYSTEM = {"role": "system", "content": "You are a helpful assistant. Answer in two sentences."}


class Llama:
    def __init__(self, folder: Path) -> None:
        self.config = json.loads((folder / "config.json").read_text())
        self.tokenizer = Tokenizer.from_file(folder / "tokenizer.json").compile()
        tensors = safetensors.deserialize((folder / "model.safetensors").read_bytes())
        self.weights = {name.removeprefix("model."): _widen(each) for name, each in tensors}

    def chat(self, messages: Sequence[Mapping[str, str]], limit: int) -> str:
        turns = (f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in messages)
        prompt = self.tokenizer.encode("".join(turns) + "<|im_start|>assistant\n").ids
        return str(self.tokenizer.decode(list(self._generate(prompt, limit))))

    def _generate(self, tokens: list[int], limit: int) -> Iterator[int]:
        past: Past = {}
        for _ in range(limit):
            tokens = [int(self._logits(tokens, past).argmax())]
            if tokens[0] == self.config["eos_token_id"]:
                return
            yield tokens[0]

    def _logits(self, tokens: list[int], past: Past) -> Array:
        embedding = self.weights["embed_tokens.weight"]
        x = embedding[tokens]
        for layer in (f"layers.{n}" for n in range(self.config["num_hidden_layers"])):
            x = x + self._attend(
                f"{layer}.self_attn", self._norm(f"{layer}.input_layernorm", x), past
            )
            normed = self._norm(f"{layer}.post_attention_layernorm", x)
            gate, up = (self._project(f"{layer}.mlp.{part}", normed) for part in ("gate", "up"))
            x = x + self._project(f"{layer}.mlp.down", gate * (1 + np.tanh(gate / 2)) / 2 * up)
        return embedding @ self._norm("norm", x[-1])

    def _attend(self, name: str, x: Array, past: Past) -> Array:
        """The axes are key-value head, query head within it, position and feature."""
        size = self.config["hidden_size"] // self.config["num_attention_heads"]
        shape = (len(x), self.config["num_key_value_heads"], -1, size)
        q, k, v = (
            self._project(f"{name}.{p}", x).reshape(shape).transpose(1, 2, 0, 3) for p in "qkv"
        )
        keys, values = past.get(name, (k[:, :, :0], v[:, :, :0]))
        positions = np.arange(len(x)) + keys.shape[2]
        keys = np.concatenate([keys, self._rotate(k, positions)], axis=2)
        values = np.concatenate([values, v], axis=2)
        past[name] = keys, values
        scores = self._rotate(q, positions) @ keys.swapaxes(2, 3) / size**0.5
        scores[..., np.arange(keys.shape[2]) > positions[:, None]] = -np.inf
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = shares / shares.sum(-1, keepdims=True) @ values
        return self._project(f"{name}.o", mixed.transpose(2, 0, 1, 3).reshape(x.shape))

    def _rotate(self, x: Array, positions: npt.NDArray[np.int_]) -> Array:
        a, b = np.split(x, 2, axis=-1)
        rates = self.config["rope_theta"] ** -np.linspace(0, 1, a.shape[-1], endpoint=False)
        angles = np.outer(positions, rates).astype(np.float32)
        cos, sin = np.cos(angles), np.sin(angles)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

    def _norm(self, name: str, x: Array) -> Array:
        scale = np.sqrt((x * x).mean(-1, keepdims=True) + self.config["rms_norm_eps"])
        return x / scale * self.weights[f"{name}.weight"]

    def _project(self, name: str, x: Array) -> Array:
        return x @ self.weights[f"{name}_proj.weight"].T


def _widen(tensor: Mapping[str, Any]) -> Array:
    """NumPy has no bfloat16, which is the upper half of a float32."""
    bits = np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16
    return bits.view(np.float32).reshape(tensor["shape"])


def main(folder: str, socket: str) -> None:
    model = Llama(Path(folder))

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            text = model.chat([SYSTEM, *request["messages"]], request["max_tokens"])
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": text}}]}).encode())

    socketserver.UnixStreamServer(socket, Handler).serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])
