"""What the chat and completion routes share: accepted fields, usage and the reply's envelope."""

import os
import time

from .executor import Refusal
from .host import Json

SAMPLING = """
    model frequency_penalty logit_bias logprobs max_tokens n presence_penalty seed stop stream
    stream_options temperature top_p user best_of use_beam_search top_k top_p_min min_p
    repetition_penalty length_penalty early_stopping stop_token_ids include_stop_str_in_output
    ignore_eos min_tokens skip_special_tokens spaces_between_special_tokens truncate_prompt_tokens
    add_special_tokens response_format echo lora_request disaggregated_params prompt_ignore_length
"""


def validate(request: object, required: str, fields: str) -> Json:
    if not isinstance(request, dict):
        raise Refusal("Input should be a valid dictionary")
    for name in ("model", required):
        if request.get(name) is None:
            raise Refusal(
                str([{"type": "missing", "loc": ("body", name), "msg": "Field required"}])
            )
    for name in request.keys() - {required, *SAMPLING.split(), *fields.split()}:
        message = "Extra inputs are not permitted"
        raise Refusal(str([{"type": "extra_forbidden", "loc": ("body", name), "msg": message}]))
    if request.get("stream_options") is not None and not request.get("stream"):
        raise Refusal("Value error, stream_options can only be set if stream is true")
    for name in ("max_tokens", "max_completion_tokens"):
        if request.get(name) is not None and int(request[name]) < 1:
            raise Refusal(f"{name} must be greater than 0")
    return request


def envelope(request: Json, prefix: str, kind: str) -> Json:
    """The model's name is echoed and never checked."""
    identity = f"{prefix}-{os.urandom(16).hex()}"
    return {"id": identity, "object": kind, "created": int(time.time()), "model": request["model"]}


def usage(prompt_tokens: int, completion_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "completion_tokens": completion_tokens,
        "prompt_tokens_details": {"cached_tokens": 0},
    }
