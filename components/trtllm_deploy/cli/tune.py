"""`trtllm-deploy tune`"""

import shlex
from argparse import Namespace
from dataclasses import asdict, dataclass, replace

from ..inference import benchmark
from ..node.protocol.errors import Failure
from ..settings import catalog, recipe
from . import bench, connection, output
from .deployment import Deployment
from .experiment import Change, Experiment
from .project import Config

_DRAFT_LENGTH = "speculative.draftLength"
_BAR = 24


@dataclass(frozen=True)
class Trial:
    change: Change
    result: benchmark.Result | None
    error: str | None = None

    @property
    def speed(self) -> float:
        return self.result.total_tokens_per_second if self.result else 0


def run(args: Namespace) -> int:
    changes = _changes(args.setting or _DRAFT_LENGTH, args.values)
    deployed = Deployment.read(args.stack)
    model = deployed.running(args.model).name
    config = Config(args.stack)
    changes = [_placed(each, model, config) for each in changes]
    output.note(
        f"The endpoint will restart up to {len(changes) + 1} times: once for each of "
        f"{len(changes)} trials, and once to put it back as it was."
    )
    if not (args.yes or output.confirm("Go on?")):
        raise Failure("Nothing was changed. To restart it with no question, add --yes.")
    trials: list[Trial] = []
    with Experiment(args.stack) as experiment:
        try:
            for change in changes:
                output.note(f"Trying {change}")
                trials.append(_try(experiment, deployed, change, args))
        finally:  # what was measured is worth having after Ctrl-C too
            if any(trial.result for trial in trials):
                report(trials, experiment.stack.name, args.json)
    if not any(trial.result for trial in trials):
        raise Failure("Every trial failed, for the reasons above.")
    return 0


def _changes(setting: str, values: list[str]) -> list[Change]:
    setting = setting.rpartition(":")[2]
    if not values and setting != _DRAFT_LENGTH:
        raise Failure(f"Give the values to try, as in `trtllm-deploy tune {setting} 1 2 4`.")
    without = Change("speculative" if setting == _DRAFT_LENGTH else setting, None)
    values = values or ["none", "2", "3", "4", "5"]
    return [without if value == "none" else Change(setting, value) for value in values]


def _placed(change: Change, model: str, config: Config) -> Change:
    """The change as `pulumi config` takes it: with `models`, inside the model's entry."""
    block, prefix = config.values, ""
    if entries := config.values.get("models"):
        names = [str(entry.get("name", "")).strip() for entry in entries]
        if model not in names:
            raise Failure(f"The stack file no longer has the model {model}. Run `pulumi up` first.")
        block, prefix = entries[names.index(model)], f"models[{names.index(model)}]."
    setting = change.setting.removeprefix(prefix)
    has_draft = {"speculative", "recipe"} & {*block, *config.values}
    if setting.startswith("speculative") and not has_draft:
        raise Failure(
            f"{model} has no `speculative` draft model. Name a setting and its values, "
            "as in `trtllm-deploy tune serve.maxBatchSize 8 64`."
        )
    value = change.value
    try:  # Removing a key that a recipe has would only bring the recipe's value back.
        if value is None and recipe.sets(config.values, catalog.project_file(), prefix + setting):
            value = recipe.REMOVE
    except ValueError as error:
        raise Failure(str(error)) from None
    return Change(config.key(prefix + setting), value)


def _try(experiment: Experiment, before: Deployment, change: Change, args: Namespace) -> Trial:
    try:
        deployed = Deployment.of(experiment.deploy(change), before.credentials)
        with connection.to_stack(replace(deployed, keys=before.keys), args.model) as (
            client,
            model,
        ):
            result = benchmark.measure(
                client, model, args.concurrency, args.rounds, args.max_tokens
            )
    except Failure as error:
        output.note(f"{change} failed: {error}")
        return Trial(change, None, str(error))
    return Trial(change, result)


def report(trials: list[Trial], stack: str, as_json: bool) -> None:
    best = max(trials, key=lambda trial: trial.speed)
    baseline = next(trial for trial in trials if trial.result)
    speed_up = best.speed / baseline.speed
    command = shlex.join(["pulumi", *best.change.command(stack)])
    if as_json:
        summary = {"best": asdict(best.change), "speed_up": speed_up, "command": command}
        output.print_json({"trials": [asdict(trial) for trial in trials], **summary})
        return
    rows = []
    for trial in trials:
        cells = bench.cells(trial.result) if trial.result else ["-"] * len(bench.HEADINGS)
        gain = f"{trial.speed / baseline.speed:.2f}x" if trial.result else "failed"
        rows.append((str(trial.change), *cells, gain, "#" * round(_BAR * trial.speed / best.speed)))
    output.print_table(("trial", *bench.HEADINGS, "speed-up", ""), *rows)
    print(f"\nBest: {best.change}, {speed_up:.2f} times as fast as {baseline.change}. To keep it:")
    print(f"  {command}\n  {shlex.join(['pulumi', 'up', '--stack', stack])}", flush=True)
