"""The command line, which is also the command's help."""

import argparse
import re
import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import NoReturn

from . import periods

STACKS = ("spark", "h100", "gpt-oss")
_ABOUT = """Use an endpoint that `pulumi up` deployed. Run it in the Pulumi project's folder:
it reads the stack's outputs and opens its own SSH tunnel."""
_EXIT_CODES = """exit codes: 0 success, 1 failure, 2 a mistake on the command line,
3 `status`, `selftest` or `fabric` found a fault, 130 interrupted"""


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Never repeats the value of an unknown flag, which may be a secret."""
        message = re.sub(r"(?s)unrecognized arguments: (-[^=\s]+).*", r"\1 is not a flag", message)
        super().error(
            re.sub(r"argument (\S+): expected one argument", r"\1 needs a value", message)
        )


class _Version(argparse.Action):
    def __call__(self, parser: ArgumentParser, *_: object) -> NoReturn:
        from importlib import metadata  # slow to import

        print(parser.prog, metadata.version("trtllm-deploy"))
        parser.exit()


def parser() -> ArgumentParser:
    root = _Parser(prog="trtllm-deploy", description=_ABOUT, epilog=_EXIT_CODES)
    root.add_argument("-s", "--stack", help="the Pulumi stack (default: the selected one)")
    root.add_argument("--version", action=_Version, nargs=0, help="print the version")
    commands = root.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary, groups in (
        ("status", "show each node, and check that the model generates", (_stack, _json, _model)),
        ("top", "watch the models and the hosts, live", (_stack, _json, _top)),
        ("usage", "count requests by key and model over a period", (_stack, _json, _usage)),
        ("logs", "print the server's log, with every rank in it", (_stack, _model, _logs)),
        ("tunnel", "forward a local port to the endpoint until Ctrl-C", (_stack, _json, _tunnel)),
        ("chat", "stream an answer, with reasoning on stderr", (_stack, _json, _url, _chat)),
        ("launch", "start a coding agent on a model", (_stack, _json, _url, _launch)),
        ("harmony", "talk to gpt-oss in raw harmony", (_stack, _json, _url, _harmony)),
        ("bench", "measure time to first token and tokens/s", (_stack, _json, _url, _bench)),
        ("load", "wake a model that loads on demand", (_stack, _name)),
        ("unload", "put a model that loads on demand to sleep", (_stack, _name)),
        ("tune", "restart with each value of a setting, and compare", (_stack, _json, _tune)),
        ("keys", "list, add and revoke the API keys in a stack's config", (_stack, _json, _keys)),
        ("selftest", "check each feature as a client would", (_stack, _json, _url, _selftest)),
        ("report", "write an archive for a bug report, with no secrets", (_stack, _json, _report)),
        ("fabric", "measure the links between the hosts", (_stack, _json)),
        ("recipes", "list ready-made settings, or see if a model fits", (_stack, _json, _recipes)),
        ("gc", "show what takes the disks, and remove what is unused", (_stack, _json, _gc)),
        ("autostop", "destroy rented VMs that no client uses", (_stack, _json, _autostop)),
        ("init", "write a new Pulumi project", (_init, _recipe)),
        ("setup", "install Pulumi, and set a stack's hosts and secrets", (_setup, _recipe)),
    ):
        command = commands.add_parser(name, help=summary, description=summary, epilog=_EXIT_CODES)
        for add in groups:
            add(command)
    return root


def parse(argv: list[str]) -> argparse.Namespace:
    """What follows `--` belongs to the client that `launch` starts, flags included."""
    end = [*argv, "--"].index("--")
    if "launch" in argv[:end] and (args := parser().parse_args(argv[:end])).command == "launch":
        args.arguments = argv[end + 1 :]
        return args
    return parser().parse_args(argv)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _port(text: str) -> int:
    if _count(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text} is not a port, from 1 to 65535")
    return int(text)


def _number(command: ArgumentParser, flag: str, default: int, about: str) -> None:
    about = f"{about} (default: {default})"
    command.add_argument(flag, type=_count, default=default, metavar="N", help=about)


def _stack(command: ArgumentParser) -> None:
    about = "the Pulumi stack (default: the selected one)"
    command.add_argument("-s", "--stack", default=argparse.SUPPRESS, help=about)


def _json(command: ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="print JSON")


def _model(command: ArgumentParser) -> None:
    command.add_argument("--model", help="with several models, the name of one")


def _name(command: ArgumentParser) -> None:
    command.add_argument("name", help="the model's name")


def _url(command: ArgumentParser) -> None:
    add = command.add_argument_group("any server, in place of a stack").add_argument
    add("--url", help="its address, ending in /v1; a key is read from TRTLLM_API_KEY")
    add("--model", help="the model to ask for (default: the first that it lists)")
    add("--ca-certificate", type=Path, metavar="FILE", help="the CA to trust for https")


def _logs(command: ArgumentParser) -> None:
    command.add_argument("-f", "--follow", action="store_true", help="keep printing new lines")
    about = "how many past lines (default: 200, or all with --since)"
    command.add_argument("--lines", type=_count, metavar="N", help=about)
    about = "only the lines of this last period, such as 30m, 12h or 7d"
    command.add_argument("--since", type=periods.seconds, metavar="PERIOD", help=about)
    command.add_argument("--gateway", action="store_true", help="the gateway's log: its requests")
    command.add_argument("--host", help="with several replicas, the host of one")


def _selftest(command: ArgumentParser) -> None:
    about = "send one test alert instead, and say what came back"
    command.add_argument("--alerts", action="store_true", help=about)


def _report(command: ArgumentParser) -> None:
    _number(command, "--lines", 2000, "how many lines of each log")
    command.add_argument("--no-selftest", action="store_true", help="send the model no request")


def _period(command: ArgumentParser, flag: str, default: str, about: str) -> None:
    about = f"{about}, such as 30m, 12h or 7d (default: {default})"
    command.add_argument(flag, type=periods.seconds, default=default, metavar="PERIOD", help=about)


def _top(command: ArgumentParser) -> None:
    _period(command, "--history", "5m", "the time that the graphs cover")
    about = "watch for this long, then print (default: until Ctrl-C in a terminal, else 4)"
    command.add_argument("--seconds", type=_count, metavar="N", help=about)


def _usage(command: ArgumentParser) -> None:
    _period(command, "--since", "24h", "how far back to count")


def _tunnel(command: ArgumentParser) -> None:
    command.add_argument("--port", type=_port, help="the local port (default: the server's)")
    command.add_argument("--model", help="forward to this model's engine, and not to the gateway")


def _keys(command: ArgumentParser) -> None:
    actions = command.add_subparsers(dest="action", metavar="ACTION")
    listing = actions.add_parser("list", help="show their labels and limits (the default)")
    new = actions.add_parser("add", help="make a key, and print it")
    revoke = actions.add_parser("revoke", help="remove a key and its limits")
    for action in (listing, new, revoke):
        _stack(action)
        action.add_argument("--json", action="store_true", default=argparse.SUPPRESS)
    for action in (new, revoke):
        action.add_argument("label", help="whose key it is, such as ann or ci")
    add = new.add_argument
    add("--model", action="append", help="a model that it may use; repeat for more (default: all)")
    add("--requests-per-minute", type=_count, metavar="N", help="its rate limit (default: none)")
    add(
        "--expires", metavar="DATE", help="the day it stops working, as 2027-03-01 (default: never)"
    )
    add("--replace", action="store_true", help="give an existing key a new value")
    revoke.add_argument("-y", "--yes", action="store_true", help="do not ask")


def _sampling(command: ArgumentParser) -> None:
    command.add_argument("--max-tokens", type=_count, metavar="N", help="the longest reply")
    command.add_argument("--temperature", type=float, metavar="T", help="0 is greedy (default: 1)")


def _chat(command: ArgumentParser) -> None:
    add = command.add_argument
    add("message", nargs="*", help="what to ask (default: stdin; in a terminal, a conversation)")
    add("--system", metavar="TEXT", help="a system message")
    _sampling(command)


def _launch(command: ArgumentParser) -> None:
    add = command.add_argument
    add("client", choices=("claude", "codex", "opencode"), help="its own arguments follow --")
    about = "the Pulumi project (default: this folder, or else the one that `setup` last ran in)"
    add("--project", type=Path, metavar="FOLDER", help=about)
    add("--print", action="store_true", help="print its settings as a shell script; start nothing")


def _harmony(command: ArgumentParser) -> None:
    add = command.add_argument
    add("message", nargs="*", help="the user's message, which follows any --messages")
    add("--system", metavar="TEXT", help="the model's identity, in the system message")
    add("--developer", metavar="TEXT", help="instructions, in the developer message")
    add("--reasoning", choices=("low", "medium", "high"), help="the effort (default: medium)")
    add("--tools", metavar="FILE", help="a JSON list of functions, as in OpenAI's chat API")
    add("--messages", metavar="FILE", help="a JSON list of earlier messages and tool results")
    add("--prompt", metavar="FILE", help="send this ready-made harmony instead; - is stdin")
    _sampling(command)


def _load(command: ArgumentParser) -> None:
    _number(command, "--rounds", 5, "requests in each stream, after one to warm up")
    _number(command, "--max-tokens", 128, "tokens in each reply")


def _bench(command: ArgumentParser) -> None:
    add = command.add_argument
    about = "streams at once (default: 1 8)"
    add("--concurrency", type=_count, nargs="+", default=[1, 8], metavar="N", help=about)
    _load(command)


def _tune(command: ArgumentParser) -> None:
    add = command.add_argument
    add("setting", nargs="?", help="such as serve.maxBatchSize (default: the draft length)")
    add("values", nargs="*", help="the values to try; none leaves the setting out")
    add("-y", "--yes", action="store_true", help="do not ask before restarting the endpoint")
    _model(command)
    _number(command, "--concurrency", 1, "streams at once")
    _load(command)


def _recipes(command: ArgumentParser) -> None:
    add, either = command.add_argument, command.add_mutually_exclusive_group().add_argument
    either("name", nargs="?", help="show what this recipe sets")
    either("--fit", metavar="MODEL", help="say whether a hub model fits, and what would")
    add("--gpu", help="such as gb10 or h100 (default: the stack's)")
    add("--gpus", type=_count, metavar="N", help="how many, on all hosts (default: the stack's)")
    add("--memory", type=_count, metavar="GIB", help="with --fit: each GPU's (default: the usual)")
    add("--revision", default="main", help="with --fit: the model's branch, tag or commit")


def _gc(command: ArgumentParser) -> None:
    command.add_argument("-y", "--yes", action="store_true", help="remove without asking")


def _autostop(command: ArgumentParser) -> None:
    about = "how long with no request counts as idle"
    command.add_argument("--idle-minutes", type=_count, required=True, metavar="N", help=about)
    command.add_argument("-y", "--yes", action="store_true", help="destroy without asking")


def _recipe(command: ArgumentParser) -> None:
    command.add_argument("--recipe", metavar="NAME", help="serve this recipe; see `recipes`")


def _init(command: ArgumentParser) -> None:
    command.add_argument("template", choices=STACKS, help="the stack to start from")
    command.add_argument("folder", nargs="?", type=Path, default=Path(), help="default: this one")


def _setup(command: ArgumentParser) -> None:
    add = command.add_argument
    add("folder", nargs="?", type=Path, default=Path(), help="the project (default: this folder)")
    about = "the stack to configure (default: the project's only one, or spark)"
    add("-s", "--stack", default=argparse.SUPPRESS, help=about)
    about = "an ssh_config alias or [user@]host[:port], for the stack's next or named host"
    add("--host", action="append", default=[], metavar="[NAME=]TO", help=about)
    about = "a secret such as hfToken or sudoPassword-spark-a, read from FILE (- is stdin)"
    add("--secret", action="append", default=[], type=_secret, metavar="KEY=FILE", help=about)
    add("-y", "--yes", "--no-input", action="store_true", help="ask nothing")
    add("--no-profile", action="store_true", help="leave the shell's start-up files alone")


def _secret(text: str) -> tuple[str, str]:
    try:
        key, file = text.split("=", 1)
        return key, sys.stdin.read() if file == "-" else Path(file).expanduser().read_text()
    except (
        OSError,
        RuntimeError,
        ValueError,
    ):  # The error would show FILE, which may be the secret.
        raise argparse.ArgumentTypeError(
            "takes KEY=FILE, with a readable file or -, to keep secrets out of process lists"
        ) from None
