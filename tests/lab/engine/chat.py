"""POST /v1/chat/completions, with the reasoning and tool parsers and the harmony adapter."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from . import host, model, protocol
from .executor import Executor, Refusal
from .host import Json

FIELDS = """
    max_completion_tokens top_logprobs tools tool_choice reasoning_effort add_generation_prompt
    documents chat_template chat_template_kwargs prompt_token_ids cache_salt
"""
Token = tuple[str, str]  # the field of the message that it lands in, if any, and its text


def complete(executor: Executor, body: object) -> Json | Iterator[Json]:
    request = protocol.validate(body, "messages", FIELDS)
    harmony = executor.config["model_type"] == "gpt_oss"
    harmony = harmony and os.environ.get("DISABLE_HARMONY_ADAPTER") != "1"
    if harmony:
        try:
            model.vocabulary()
        except RuntimeError as error:
            host.log(f"Error in harmony chat completion: %s {error}", "E")
            raise Refusal(str(error), kind="internal_error") from None
    prompt = " ".join(f"{turn['role']} {turn.get('content')}" for turn in request["messages"])
    prompt_tokens = len(model.split(prompt))
    tokens = _script(executor, request, prompt, harmony) if executor.admit(prompt_tokens) else []
    limit = model.limit(request)
    called = any(field == "tool_calls" for field, _ in tokens)
    finish = "length" if len(tokens) >= limit else "tool_calls" if called else "stop"
    usage = protocol.usage(prompt_tokens, len(tokens[:limit]))
    reply = Reply(request, executor.run(tokens[:limit]), finish, usage, harmony)
    return reply.stream() if request.get("stream") else reply.whole()


def _script(executor: Executor, request: Json, prompt: str, harmony: bool) -> list[Token]:
    if backend := host.read("backend"):
        return [("content", text) for text in model.ask_backend(backend, request)]
    values, last = executor.arguments.values, request["messages"][-1]
    thought = model.split(model.THOUGHT)
    thinks = (request.get("chat_template_kwargs") or {}).get("enable_thinking", True)
    tokens: list[Token] = []
    if harmony:  # the channel's header costs three tokens that the client never sees
        tokens = [("", "")] * 3 + [("reasoning", text) for text in thought] + [("", "")] * 6
    elif executor.config["model_type"].startswith("qwen3") and thinks:
        if values.get("reasoning_parser"):
            tokens = [("", ""), *(("reasoning_content", text) for text in thought), ("", "")]
        else:
            tokens = [("content", text) for text in ("<think>\n", *thought, "\n</think>\n\n")]
    result = last.get("content") if last["role"] == "tool" else None
    if request.get("tools") and request.get("tool_choice") != "none" and result is None:
        tool = request["tools"][0]["function"]
        arguments = model.tool_arguments(tool.get("parameters", {}).get("required", []))
        if harmony or values.get("tool_parser"):
            call = json.dumps({"name": tool["name"], "arguments": arguments})
            return [*tokens, ("tool_calls", call)]
        call = json.dumps({"name": tool["name"], "arguments": json.loads(arguments)})
        return [*tokens, ("content", f"<tool_call>\n{call}\n</tool_call>")]
    answer = model.answer(request, prompt, result, greedy=executor.greedy)
    return tokens + [("content", text) for text in answer]


def _fields(tokens: Sequence[Token]) -> Json:
    fields: Json = {}
    for field, text in tokens:
        if field == "tool_calls":
            call = {"index": 0, "id": f"chatcmpl-tool-{os.urandom(8).hex()}", "type": "function"}
            fields[field] = [call | {"function": json.loads(text)}]
        elif field:
            fields[field] = fields.get(field, "") + text
    return fields


@dataclass(frozen=True)
class Reply:
    request: Json
    steps: Iterator[Sequence[Token]]
    finish: str
    usage: Json
    harmony: bool

    def whole(self) -> Json:
        steps = list(self.steps)
        tokens = [token for step in steps for token in step]
        message: Json = {"role": "assistant", "content": "", "tool_calls": []}
        message |= {"reasoning_content": None, "reasoning": None} | _fields(tokens)
        choice = {"index": 0, "message": message, "finish_reason": self.finish}
        unset = ("logprobs", "stop_reason", "mm_embedding_handle", "disaggregated_params")
        choice |= dict.fromkeys(unset) | self._speed(len(tokens), len(steps))
        envelope = protocol.envelope(self.request, "chatcmpl", "chat.completion")
        return envelope | {"choices": [choice], "usage": self.usage, "prompt_token_ids": None}

    def stream(self) -> Iterator[Json]:
        envelope = protocol.envelope(self.request, "chatcmpl", "chat.completion.chunk")
        done = 0
        for count, step in enumerate(self.steps, 1):
            if count == 1:
                yield envelope | {"choices": [{"index": 0, "delta": {"role": "assistant"}}]}
            done += len(step)
            choice: Json = {"index": 0, "delta": _fields(step)}
            if not self.harmony:
                choice |= self._speed(done, count)
            if done == self.usage["completion_tokens"]:
                choice["finish_reason"] = self.finish
            yield envelope | {"choices": [choice]}
        if self.harmony or self.request.get("stream_options") is not None:
            yield envelope | {"choices": [], "usage": self.usage}

    def _speed(self, tokens: int, steps: int) -> Json:
        known = steps and not self.harmony
        return {"avg_decoded_tokens_per_iter": tokens / steps if known else None}
