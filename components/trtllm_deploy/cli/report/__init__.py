"""`trtllm-deploy report`: one archive for a bug report, with the secrets removed.

It is needed most when things are broken, so a part that cannot be had becomes a line in
problems.txt. Only the stack's config is essential, because it says what the secrets are.
"""

import contextlib
import dataclasses
import io
import json
import os
import platform
import re
import tarfile
import time
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from ...inference.openai_api import Json
from ...node import protocol
from ...node.protocol.errors import Failure
from ...ssh import remote_node
from ...ssh.agent import Credentials
from ...vendors import pulumi_cli
from .. import output, selftest
from ..deployment import Deployment, credentials_of
from ..project import Config, pulumi
from .redaction import REMOVED, Redactor, is_secret_name

_PACKAGES = ("trtllm-deploy", "pulumi", "pulumi-command", "pulumi-docker", "pydantic", "httpx")
_CHECKING_STEP = re.compile(r"/node (assign|preflight|link|smoke) ")


@dataclasses.dataclass
class _Report:
    files: Json = dataclasses.field(default_factory=dict)  # text, or JSON, by path
    problems: list[str] = dataclasses.field(default_factory=list)
    redactor: Redactor = dataclasses.field(default_factory=Redactor)

    @contextlib.contextmanager
    def part(self, name: str) -> Iterator[None]:
        try:
            yield
        except Failure as error:
            self.problems.append(f"{name}: {error}")


def run(args: Namespace) -> int:
    config, report = Config(args.stack, reveal=True), _Report()
    report.files["versions.json"] = _versions()
    report.files["settings.json"] = _settings(config.entries, report.redactor)
    with report.part("The hosts"):
        exported = pulumi("stack", "export", "--show-secrets", stack=args.stack)
        state = json.loads(exported)["deployment"] or {}
        _hosts(report, state.get("resources") or [], credentials_of(config), args.lines)
    if not args.no_selftest:
        with report.part("selftest"):
            output.note("Running selftest")
            report.files["selftest.json"] = list(selftest.rows(Deployment.read(args.stack)))

    report.redactor.learn({k: v for k, v in os.environ.items() if _is_own_secret(k)})
    problems = report.redactor.clean(report.problems)
    files = {name: report.redactor.clean(content) for name, content in report.files.items()}
    files["problems.txt"] = "".join(f"{each}\n" for each in problems)
    path = _write(files)
    if args.json:
        output.print_json({"file": str(path), "contents": sorted(files), "problems": problems})
        return 0
    for problem in problems:
        output.note(f"Left out. {problem}")
    output.note("Secrets are removed, but host names, user names and addresses are not.")
    print(path)
    return 0


def _versions() -> Json:
    return {
        "platform": platform.platform(),
        "python": platform.python_version(),
        "pulumi": pulumi_cli.installed(),
        "node": remote_node.version(),
        "packages": {name: metadata.version(name) for name in _PACKAGES},
    }


def _settings(config: Json, redactor: Redactor) -> Json:
    settings = {}
    for key, entry in config.items():
        text = entry.get("value") or ""
        settings[key] = entry.get("objectValue", _parsed(text))
        if entry.get("secret") or is_secret_name(key.partition(":")[2]):
            for value in (text, *_leaves(entry.get("objectValue"))):
                redactor.add(value)
            settings[key] = REMOVED
        else:
            redactor.learn({key.partition(":")[2]: settings[key]})
    return settings


def _parsed(text: str) -> object:
    """The block that a text holds as JSON or YAML, or else the text."""
    with contextlib.suppress(yaml.YAMLError, ValueError, TypeError):
        if isinstance(block := yaml.safe_load(text), dict | list):
            return json.loads(json.dumps(block, default=str))
    return text


def _leaves(value: object) -> list[str]:
    """The values in a block. Pulumi does not say which of a block's values is secret."""
    if isinstance(value, dict | list):
        inner = value.values() if isinstance(value, dict) else value
        return [leaf for each in inner for leaf in _leaves(each)]
    return [] if value is None or isinstance(value, bool) else [str(value)]


def _is_own_secret(variable: str) -> bool:
    return is_secret_name(variable) and not variable.endswith(("_FILE", "_SOCK"))


def _hosts(report: _Report, resources: list[Json], credentials: Credentials, lines: int) -> None:
    """Reads the hosts from the state, since a stack whose first `up` failed has no outputs."""
    logins, checks = {}, {}
    for resource in resources:
        outputs = {key: _revealed(value) for key, value in resource.get("outputs", {}).items()}
        if resource["type"].endswith(":Identity") and (login := outputs.get("login")):
            logins[login["name"]] = login
        elif _CHECKING_STEP.search(str(outputs.get("create"))):
            checks[resource["urn"].rpartition("::")[2]] = _parsed(outputs.get("stdout") or "")
    report.files["checks.json"] = checks
    if not logins:
        raise Failure("The stack has not logged in to any host yet.")

    def collect(name: str) -> None:
        output.note(f"Collecting from {name}")
        with report.part(name), remote_node.connect(logins[name], credentials) as session:
            report.files[f"hosts/{name}/status.json"] = remote_node.call(session, "status")
            found = remote_node.call(session, "report", protocol.Report(lines), seconds=180)
            report.files |= {f"hosts/{name}/{file}": text for file, text in found["files"].items()}
            for engine in found["engines"].values():  # parsed, so that its keys are checked
                engine["server"]["options"] = _parsed(engine["server"]["options"])
            report.redactor.learn(found["engines"])  # may have variables that are no longer set
            report.files[f"hosts/{name}/engines.json"] = found["engines"]

    with ThreadPoolExecutor(len(logins)) as pool:
        list(pool.map(collect, logins))


def _revealed(value: Any) -> Any:
    """An exported state wraps each secret value in an object."""
    wrapped = isinstance(value, dict) and "plaintext" in value
    return json.loads(value["plaintext"]) if wrapped else value


def _write(files: Json) -> Path:
    name = time.strftime("trtllm-report-%Y%m%d-%H%M%S")
    path = Path(f"{name}.tar.gz")
    path.touch(0o600, exist_ok=False)
    with tarfile.open(path, "w:gz") as archive:
        for file, content in sorted(files.items()):
            text = content if isinstance(content, str) else json.dumps(content, indent=2) + "\n"
            member, data = tarfile.TarInfo(f"{name}/{file}"), text.encode(errors="replace")
            member.size, member.mtime = len(data), time.time()
            archive.addfile(member, io.BytesIO(data))
    return path
