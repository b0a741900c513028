"""Finds Pulumi for the tests: on PATH, else Pulumi's own release, else a build from its Go modules.

`python -m lab.toolchain` installs it ahead of time.
"""

import fcntl
import os
import platform
import pwd
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path

VERSION = "3.277.0"
PLUGINS = {"command": "1.2.1", "docker": "5.2.0"}
GO_VERSION = "1.26.8"
OLDEST_GO = (1, 21)  # The first that can fetch the newer Go which a module asks for.
_GO_VARIABLES = {"CGO_ENABLED": "0", "GOGC": "400", "GOTOOLCHAIN": "auto"}

# The account's home and not $HOME, which the lab and the tests replace.
_HOME = Path(pwd.getpwuid(os.getuid()).pw_dir)
CACHE = Path(os.environ.get("TRTLLM_TOOLCHAIN_CACHE") or _HOME / ".cache/trtllm-deploy-toolchain")
_RELEASE = CACHE / f"release-{VERSION}"
_BUILT = CACHE / f"optimised-{VERSION}"
_LAB = Path(__file__).resolve().parent

_OLD_LANGUAGE_HOST = "pulumi-language-python-3.68"
_LANGUAGE_WRAPPER = f"""#!/bin/sh
# This language host takes the project's options as flags, which the engine no longer passes.
virtualenv=$(sed -n 's/^ *virtualenv: *//p' Pulumi.yaml 2>/dev/null)
exec "${{0%/*}}/{_OLD_LANGUAGE_HOST}" -virtualenv="$virtualenv" -root="$PWD" "$@"
"""


class ToolchainError(Exception):
    """Pulumi could be neither found, downloaded nor built."""


def ensure() -> None:
    """Installs or builds what is missing."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if find() is None and not _install_release():
            _build(_BUILT)
        folder = _require()
        if not (folder / _OLD_LANGUAGE_HOST).exists():
            _install_official_plugins(folder)


def find() -> Path | None:
    """The folder that holds the best `pulumi` at hand."""
    on_path = shutil.which("pulumi")
    folders = [Path(on_path).parent] if on_path else []
    folders = [folder for folder in folders if CACHE not in folder.parents]
    folders += [root / "bin" for root in (_RELEASE, _BUILT)]
    return next((folder for folder in folders if (folder / "pulumi").exists()), None)


def environment(pulumi_home: Path) -> dict[str, str]:
    """The variables to lay over os.environ, but for the backend and the passphrase."""
    for name in PLUGINS:
        _provide_plugin(name, pulumi_home)
    return {
        "PATH": f"{_require()}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
        "PULUMI_HOME": str(pulumi_home),
        "PULUMI_SKIP_UPDATE_CHECK": "true",
        "PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION": "true",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "GOGC": "400",  # at Go's default, collecting takes a third of the CLI's start
    }


def official_plugin(name: str) -> Path | None:
    """Pulumi's own plugin, or None where the stand-in takes its place."""
    if on_path := shutil.which(f"pulumi-resource-{name}"):
        return Path(on_path)
    installed = (_plugin_path(name, home) for home in (_HOME / ".pulumi", _RELEASE))
    return next((path for path in installed if path.exists()), None)


def _require() -> Path:
    if (folder := find()) is None:
        raise ToolchainError("Pulumi is not installed. Run scripts/test, which installs it.")
    return folder


def _plugin_path(name: str, home: Path) -> Path:
    return home / "plugins" / f"resource-{name}-v{PLUGINS[name]}" / f"pulumi-resource-{name}"


def _provide_plugin(name: str, pulumi_home: Path) -> None:
    if pulumi_home.resolve() == (_HOME / ".pulumi").resolve():
        raise ToolchainError(f"{pulumi_home} is your own PULUMI_HOME; the tests need another.")
    if official := official_plugin(name):
        command = [str(official)]
    else:
        command = ["env", f"PYTHONPATH={_LAB.parent}", sys.executable, "-m", f"lab.plugins.{name}"]
    _write_script(_plugin_path(name, pulumi_home), f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')


def _write_script(path: Path, text: str) -> None:
    """Replaces the file in one step, since another Pulumi may be about to start it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_text(text)
    draft.chmod(0o755)
    draft.replace(path)


def _install_release() -> bool:
    from pulumi.automation import PulumiCommand
    from semver import VersionInfo

    _say(f"downloading Pulumi {VERSION}")
    try:
        PulumiCommand.install(str(_RELEASE), VersionInfo.parse(VERSION))
    except (OSError, subprocess.CalledProcessError) as error:
        _say(f"Pulumi's release is out of reach ({error}), so it is built from source")
        return False
    return True


def _install_official_plugins(folder: Path) -> None:
    for name, version in PLUGINS.items():
        if official_plugin(name) is None:
            command = [str(folder / "pulumi"), "plugin", "install", "resource", name, version]
            variables = {"PULUMI_HOME": str(_RELEASE), "PULUMI_SKIP_UPDATE_CHECK": "true"}
            try:
                _run(f"downloading the {name} plugin", command, CACHE, variables)
            except ToolchainError:
                _say(f"the {name} plugin is out of reach, so a stand-in takes its place")


def _build(target: Path) -> None:
    go, cli, language = _go(), _LAB / "go/cli", _LAB / "go/language"
    stamp = f"-X github.com/pulumi/pulumi/sdk/v3/go/common/version.Version=v{VERSION}"
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        folder = Path(scratch, "bin")
        for title, module, binary, linker in (
            ("building Pulumi's CLI (about 7 minutes on 2 cores)", cli, "pulumi", stamp),
            ("building Pulumi's Python host (under a minute)", language, _OLD_LANGUAGE_HOST, ""),
        ):
            options = ["-buildvcs=false", f"-ldflags=-s -w {linker}"]
            command = [go, "build", *options, "-o", str(folder / binary), "tool"]
            _run(title, command, module, _GO_VARIABLES)
        _add_python_scripts(go, folder)
        target.mkdir(exist_ok=True)
        folder.rename(target / "bin")


def _add_python_scripts(go: str, folder: Path) -> None:
    command = [go, "list", "-m", "-f", "{{.Dir}}", "github.com/pulumi/pulumi/sdk/v3"]
    env = os.environ | _GO_VARIABLES
    found = subprocess.check_output(command, cwd=_LAB / "go/cli", env=env, text=True)
    sdk = Path(found.strip(), "python")
    for script in ("cmd/pulumi-language-python-exec", "dist/pulumi-resource-pulumi-python"):
        _write_script(folder / Path(script).name, (sdk / script).read_text())
    _write_script(folder / "pulumi-language-python", _LANGUAGE_WRAPPER)


def _go() -> str:
    """A Go that is new enough, downloaded if the machine has none."""
    own = CACHE / "go/bin/go"
    for candidate in (shutil.which("go"), "/usr/local/go/bin/go", str(own)):
        if candidate and Path(candidate).exists() and _go_version(candidate) >= OLDEST_GO:
            return candidate
    if shutil.which("micromamba"):
        packages = ["-c", "conda-forge", "go-nocgo"]
        command = ["micromamba", "create", "-y", "-p", str(CACHE / "go"), *packages]
        _run("installing Go", command, CACHE, {})
        return str(own)
    machine = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
    url = f"https://go.dev/dl/go{GO_VERSION}.{sys.platform}-{machine}.tar.gz"
    _say(f"downloading Go {GO_VERSION}")
    try:
        archive, _ = urllib.request.urlretrieve(url)
    except OSError as error:
        raise ToolchainError(
            f"Could not download {url}: {error}. Put Pulumi, or Go {GO_VERSION}, on PATH."
        ) from None
    _run("unpacking Go", ["tar", "-xzf", archive], CACHE, {})
    urllib.request.urlcleanup()
    return str(own)


def _go_version(go: str) -> tuple[int, ...]:
    said = subprocess.run([go, "version"], capture_output=True, text=True, cwd=CACHE).stdout
    found = re.search(r"go(\d+(?:\.\d+)+)", said)
    return tuple(map(int, found[1].split("."))) if found else ()


def _run(title: str, command: Sequence[str], cwd: Path, variables: Mapping[str, str]) -> None:
    """Runs a long step, with a sign of life twice a minute."""
    _say(title)
    started = time.monotonic()
    with tempfile.TemporaryFile("w+") as log:
        env = {**os.environ, **variables}
        with subprocess.Popen(command, cwd=cwd, env=env, stdout=log, stderr=log) as process:
            while process.returncode is None:
                try:
                    process.wait(30)
                except subprocess.TimeoutExpired:
                    _say(f"{title}: {time.monotonic() - started:.0f} s so far")
        if process.returncode:
            log.seek(0)
            raise ToolchainError(f"Failed {title}:\n{''.join(log.readlines()[-20:])}")


def _say(text: str) -> None:
    print(f"toolchain: {text}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    try:
        ensure()
    except ToolchainError as failure:
        sys.exit(str(failure))
