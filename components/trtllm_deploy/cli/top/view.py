"""Draws a report of `top`. Under each figure is its history."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import fmean

from rich.console import Group
from rich.table import Table
from rich.text import Text

from ...inference.openai_api import Json
from .. import periods

_BARS = "▁▂▃▄▅▆▇█"
_NAME_WIDTH = 16
_GIB = 2**30


@dataclass(frozen=True)
class _Column:
    heading: str
    figure: str
    colour: str
    show: Callable[[Json], str]
    full: float | str = 0  # the value, or the figure, of a full bar; 0 for the highest seen


def _gib(row: Json, part: str, whole: str) -> str:
    return f"{row[part] / _GIB:.0f}/{row[whole] / _GIB:.0f} GiB"


def _ratio(heading: str, figure: str, colour: str) -> _Column:
    return _Column(heading, figure, colour, lambda row: f"{row[figure]:.0%}", 1)


def _amount(heading: str, figure: str, colour: str, unit: str = "", scale: int = 1) -> _Column:
    return _Column(heading, figure, colour, lambda row: f"{row[figure] * scale:,.0f}{unit}")


def _memory(heading: str, part: str, whole: str) -> _Column:
    return _Column(heading, part, "blue", lambda row: _gib(row, part, whole), whole)


_MODELS = (
    _amount("Tokens/s", "tokens_per_second", "green"),
    _amount("First token", "first_token_seconds", "cyan", " ms", 1000),
    _amount("Queue", "requests_waiting", "yellow"),
    _ratio("KV cache", "kv_cache_ratio", "magenta"),
    _ratio("Drafts accepted", "drafts_accepted_ratio", "blue"),
)
_HOSTS = (
    _ratio("GPU busy", "gpu_busy_ratio", "green"),
    _memory("GPU memory", "gpu_memory_used_bytes", "gpu_memory_bytes"),
    _memory("Free memory", "memory_available_bytes", "memory_bytes"),
    _amount("Power", "gpu_power_watts", "yellow", " W"),
    _amount("Temperature", "gpu_temperature_celsius", "red", " °C"),
)
Rows = Callable[[Json], dict[str, tuple[Text, Json]]]  # each row's caption and figures, by name


def render(report: Json, width: int) -> Group:
    heading = Text.assemble(
        (report["endpoint"], "bold"), (f"  the last {periods.show(report['seconds'])}", "dim")
    )
    tables = [
        _table(report, width, "Model", _MODELS, _model_rows),
        _table(report, width, "Host", _HOSTS, _host_rows),
    ]
    problems = [Text(each, "red") for each in report["problems"].values()]
    note = [Text(report["note"], "dim")] if report["note"] else []
    return Group(heading, "", tables[0], "", tables[1], "", *problems, *note)


def _model_rows(moment: Json) -> dict[str, tuple[Text, Json]]:
    def state(model: Json) -> Text:
        serving, others = int(model["replica_serving"] or 0), set(model["phases"]) - {"serving"}
        if model["phases"] == ["asleep"]:
            return Text("asleep", "dim")
        words = ", ".join([f"{serving}/{model['replicas']} serving", *sorted(others)])
        return Text(words, "green" if serving == model["replicas"] else "red")

    return {name: (state(each), each) for name, each in moment["models"].items()}


def _host_rows(moment: Json) -> dict[str, tuple[Text, Json]]:
    def rows(name: str, host: Json) -> Iterator[tuple[str, tuple[Text, Json]]]:
        for index, gpu in host["gpus"].items() or [("0", {"name": ""})]:
            title = f"{name} GPU {index}" if len(host["gpus"]) > 1 else name
            yield title, (Text(gpu["name"], "dim"), host | gpu)

    return dict(row for name, host in moment["hosts"].items() for row in rows(name, host))


def _table(report: Json, width: int, title: str, columns: tuple[_Column, ...], rows: Rows) -> Table:
    names = max(_NAME_WIDTH, min(width // 4, max(map(len, [*report["models"], *report["hosts"]]))))
    bars = max(4, (width - names) // len(columns) - 1)
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0), header_style="underline")
    table.add_column(title, width=names, overflow="fold")
    for column in columns:
        table.add_column(column.heading, width=bars)
    start, step = report["time"] - report["seconds"], report["seconds"] / bars
    past = [
        (min(bars - 1, max(0, int((each["time"] - start) / step))), rows(each))
        for each in report["history"]
    ]
    for name, (caption, now) in rows(report).items():
        own = [(place, each[name][1]) for place, each in past if name in each]
        cells = (_cell(column, now, own, bars) for column in columns)
        table.add_row(Text.assemble((name, "bold"), "\n", caption), *cells)
    return table


def _cell(column: _Column, now: Json, past: list[tuple[int, Json]], bars: int) -> Text:
    buckets: list[list[float]] = [[] for _ in range(bars)]
    for place, row in past:
        if (value := row.get(column.figure)) is not None:
            buckets[place].append(value)
    means = [fmean(each) if each else None for each in buckets]
    full = now.get(column.full) if isinstance(column.full, str) else column.full
    top = full or max(filter(None, means), default=1)
    line = "".join(" " if each is None else _BARS[round(min(1, each / top) * 7)] for each in means)
    figure = "-" if now.get(column.figure) is None else column.show(now)
    return Text.assemble((figure, "bold"), "\n", (line, column.colour))
