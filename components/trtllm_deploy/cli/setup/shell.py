"""Makes new terminals find Pulumi, the passphrase and this command."""

import os
import shutil
from pathlib import Path
from shlex import quote

from .. import project
from .terminal import say


def folder(variable: str = "XDG_CONFIG_HOME", default: str = ".config") -> Path:
    """This command's folder in an XDG base directory, made if it is missing."""
    path = Path(os.environ.get(variable) or Path.home() / default, "trtllm-deploy")
    path.mkdir(parents=True, exist_ok=True)
    return path


def write_environment(command: Path, passphrase_file: Path | None, *, edit_profile: bool) -> str:
    """Writes a file that sh, bash, zsh and fish can all source. Returns the command to do so."""
    # Only a link goes on PATH, so that the virtualenv does not hide the user's own Python.
    link, env = folder() / "bin/trtllm-deploy", folder() / "env"
    link.parent.mkdir(exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(command)
    path = quote(f"{link.parent}:{Path(str(shutil.which('pulumi'))).parent}")
    text = f'# Written by trtllm-deploy setup.\nexport PATH={path}:"$PATH"\n'
    text += f"export {project.VARIABLE}={quote(str(Path.cwd()))}\n"
    if passphrase_file:
        text += f"export PULUMI_CONFIG_PASSPHRASE_FILE={quote(str(passphrase_file))}\n"
    env.write_text(text)
    quoted = quote(str(env))
    for file in _start_up_files() if edit_profile else ():
        source = "source" if file.suffix == ".fish" else "."
        _add_line(file, f"test -f {quoted} && {source} {quoted} || true")
    return f". {quoted}"


def _start_up_files() -> list[Path]:
    home, shell = Path.home(), Path(os.environ.get("SHELL", "")).name
    if shell == "zsh":
        return [Path(os.environ.get("ZDOTDIR") or home, ".zshrc")]
    if shell == "fish":
        return [folder().parent / "fish/conf.d/trtllm-deploy.fish"]
    # A login shell reads the first of these that exists. Any other shell reads .bashrc.
    login = (home / name for name in (".bash_profile", ".bash_login"))
    return [next(filter(Path.is_file, login), home / ".profile"), home / ".bashrc"]


def _add_line(file: Path, line: str) -> None:
    try:
        if not file.exists() or line not in file.read_text(errors="replace").splitlines():
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("a") as text:
                text.write(f"\n{line}\n")
            say(f"added a line to {file}")
    except OSError:
        say(f"could not write {file}. Have your shell run: {line}")
