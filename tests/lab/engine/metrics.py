"""/prometheus/metrics. As upstream's, a series appears only after its first observation."""

import collections
import os

from .arguments import Arguments
from .host import Json

SLOW = "0.3 0.5 0.8 1.0 1.5 2.0 2.5 5.0 10.0 15.0 20.0 30.0 40.0 50.0 60.0 120.0 240.0 480.0 960.0"
BUCKETS = {
    "e2e_request_latency_seconds": f"{SLOW} 1920.0 7680.0",
    "request_queue_time_seconds": f"{SLOW} 1920.0 7680.0",
    "time_to_first_token_seconds": "0.001 0.005 0.01 0.02 0.04 0.06 0.08 0.1 0.25 0.5 0.75 1.0 2.5 "
    "5.0 7.5 10.0 20.0 40.0 80.0 160.0 640.0 2560.0",
    "time_per_output_token_seconds": "0.01 0.025 0.05 0.075 0.1 0.15 0.2 0.3 0.4 0.5 0.75 1.0 2.5 "
    "5.0 7.5 10.0 20.0 40.0 80.0",
}


class Metrics:
    def __init__(self, arguments: Arguments) -> None:
        # 1.3 drains the iteration records itself, whenever a request finishes.
        enabled = bool(arguments.values.get("return_perf_metrics"))
        self.reads_iterations = enabled and arguments.has("reads its own iteration records")
        # The load, token and draft series came in April 2026. Whether rc12 has them is not known.
        self._full = arguments.has("token and load metrics")
        names = ("pytorch", arguments.name) if self._full else ("undefined", "undefined")
        self._labels = 'engine_type="{}",model_name="{}"'.format(*names)
        self._families: dict[str, dict[str, float]] = collections.defaultdict(dict)

    def text(self) -> str:
        lines = []
        for family, series in self._families.items():
            lines += [f"# TYPE trtllm_{family}", *(f"trtllm_{s} {v}" for s, v in series.items())]
        return "".join(f"{line}\n" for line in lines)

    def finished(self, reason: str, prompt_tokens: int, tokens: int, times: list[float]) -> None:
        """`times` are those of the arrival, the scheduling, and the first and last token."""
        arrived, scheduled, first, last = *times[:3], times[-1]
        reason = "stop" if reason == "tool_calls" else reason
        self._count("request_success_total", 1, f',finished_reason="{reason}"')
        self._observe("e2e_request_latency_seconds", last - arrived)
        self._observe("request_queue_time_seconds", scheduled - arrived)
        self._observe("time_to_first_token_seconds", first - arrived)
        if tokens > 1:
            self._observe("time_per_output_token_seconds", (last - first) / (tokens - 1))
        if self._full:
            self._count("prompt_tokens_total", prompt_tokens)
            self._count("generation_tokens_total", tokens)

    def iterated(self, records: list[Json]) -> None:
        for record in records:
            cache = record["kvCacheStats"]
            self._set("kv_cache_hit_rate", cache["cacheHitRate"])
            self._set("kv_cache_utilization", cache["usedNumBlocks"] / cache["maxNumBlocks"])
            if not self._full:
                continue
            scheduled = record["inflightBatchingStats"]["numScheduledRequests"]
            self._set("num_scheduled_requests", scheduled)
            self._set("num_requests_running", record["numActiveRequests"])
            self._set("num_requests_waiting", record["numQueuedRequests"])
            self._set("gpu_memory_usage_bytes", record["gpuMemUsage"])
            self._set("kv_cache_max_blocks", cache["maxNumBlocks"])
            self._set("kv_cache_used_blocks", cache["usedNumBlocks"])
            if drafts := record["specDecodingStats"]:
                self._count("spec_decode_num_draft_tokens_total", drafts["numDraftTokens"])
                self._count("spec_decode_num_accepted_tokens_total", drafts["numAcceptedTokens"])
                self._set("spec_decode_acceptance_length", drafts["acceptanceLength"])

    def _set(self, name: str, value: float) -> None:
        series = f'{name}{{{self._labels},pid="{os.getpid()}"}}'
        self._families[f"{name} gauge"][series] = float(value)

    def _count(self, name: str, amount: float, labels: str = "", family: str = "") -> None:
        values = self._families[family or f"{name} counter"]
        series = f"{name}{{{self._labels}{labels}}}"
        values[series] = values.get(series, 0.0) + amount

    def _observe(self, name: str, value: float) -> None:
        family = f"{name} histogram"
        self._count(f"{name}_sum", value, family=family)
        for bound in (*BUCKETS[name].split(), "+Inf"):
            self._count(f"{name}_bucket", value <= float(bound), f',le="{bound}"', family)
        self._count(f"{name}_count", 1, family=family)
