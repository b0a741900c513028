"""The engine's calls of huggingface_hub and transformers, with the arguments that it gives them.

python -I -S pretrained.py PACKAGES ANSWERS FUNCTION ARGUMENTS prints the result as JSON.
"""

import contextlib
import hashlib
import json
import os
import sys
from pathlib import Path
from typing import Any


def download(model: str, *, revision: str | None) -> str:
    from huggingface_hub import constants, snapshot_download

    options = {"ignore_patterns": ["original/**/*"], "revision": revision}
    return str(snapshot_download(model, local_files_only=constants.HF_HUB_OFFLINE, **options))


def config(folder: str, *, trust_remote_code: bool) -> Any:
    from transformers import AutoConfig

    loaded = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    text = json.loads(loaded.get_text_config().to_json_string(use_diff=False))
    return text | {"model_type": loaded.model_type, "architectures": loaded.architectures}


def tokenizer(name: str, *, trust_remote_code: bool, sample: Any = None) -> Any:
    """With a `sample` of messages and template variables, also the prompt that it renders to."""
    from transformers import AutoTokenizer

    loaded = AutoTokenizer.from_pretrained(
        name,
        legacy=False,
        padding_side="left",
        truncation_side="left",
        trust_remote_code=trust_remote_code,
        use_fast=True,
    )
    backend = loaded.backend_tokenizer.to_str().encode()
    file = Path(sys.argv[2], f"tokenizer-{hashlib.sha256(backend).hexdigest()[:16]}.json")
    partial = file.with_suffix(f".{os.urandom(8).hex()}")
    partial.write_bytes(backend)
    partial.rename(file)
    return {
        "file": file.name,
        "chat_template": loaded.chat_template,
        "special_tokens": loaded.special_tokens_map,
        "prompt": sample and loaded.apply_chat_template(**sample, tokenize=False),
    }


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    subject, options = json.loads(sys.argv[4])
    try:
        with contextlib.redirect_stdout(sys.stderr):
            answer = {"value": globals()[sys.argv[3]](subject, **options)}
    except Exception as error:
        kind = f"{type(error).__module__}.{type(error).__name__}".removeprefix("builtins.")
        answer = {"error": f"{kind}: {error}"}
    print(json.dumps(answer))
