"""`trtllm-deploy init`: writes a Pulumi project that uses this package."""

import importlib.metadata
import json
import re
import secrets
from argparse import Namespace
from pathlib import Path

import yaml

from ..node.protocol.errors import Failure
from . import output, project, recipes

_NAME = "trtllm-deploy"
_NAME_LINE = re.compile(r"^name: ([\w.-]+)$", re.MULTILINE)
_PACKAGE = Path(__file__).resolve().parents[1]


def run(args: Namespace) -> int:
    stack_file = f"Pulumi.{args.template}.yaml"
    templates = _PACKAGE / "templates"  # in a wheel; a checkout has the originals at its root
    source = templates if templates.is_dir() else _PACKAGE.parents[1]
    files = {
        name: (source / name).read_text() for name in ("Pulumi.yaml", "__main__.py", stack_file)
    }
    if args.recipe:
        files[stack_file] = _with_recipe(files[stack_file], args.recipe, args.folder)
    origin = importlib.metadata.distribution(_NAME).read_text("direct_url.json")
    files["requirements.txt"] = f"{requirement(origin)}\n"
    folder: Path = args.folder
    identity = _project_name(folder)
    files["Pulumi.yaml"] = _NAME_LINE.sub(f"name: {identity}", files["Pulumi.yaml"])
    files[stack_file] = project.with_prefix(files[stack_file], identity)
    present = [name for name in files if (folder / name).exists() or (folder / name).is_symlink()]
    if different := [name for name in present if (folder / name).read_text() != files[name]]:
        raise Failure(
            f"{folder.resolve()} already has its own {', '.join(different)}, so nothing was "
            f"written. Give a new folder: `trtllm-deploy init {args.template} FOLDER`"
        )
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in (files | {".gitignore": ".venv/\n__pycache__/\n"}).items():
        if not (folder / name).exists():
            (folder / name).write_text(text)
            print(f"Wrote {folder / name}")
    if not args.recipe:
        output.say("For another model, see `trtllm-deploy recipes`, and give setup --recipe NAME.")
    output.stack = args.template
    output.say("\nIn that folder, run `trtllm-deploy setup`, then `pulumi up`.")
    return 0


def _project_name(folder: Path) -> str:
    """The name that the project has, or else a new one: projects of one name share their stacks."""
    file = folder / "Pulumi.yaml"
    if file.exists() and (found := _NAME_LINE.search(file.read_text())):
        return found[1]
    words = re.findall(r"[a-z][a-z0-9]*", folder.resolve().name.lower()[:30])
    return "-".join([*(words or [project.NAMESPACE]), secrets.token_hex(3)])


def _with_recipe(template: str, name: str, folder: Path) -> str:
    """Keeps a template's hosts, GPU and port, and puts the recipe in place of the rest."""
    config = yaml.safe_load(template)["config"]
    name = recipes.checked(name, config["trtllm:gpu"], folder)
    return (
        f"# `trtllm-deploy recipes {name}` shows what the recipe sets. Keys set here win over it.\n"
        + template[template.index("config:\n") : template.index("  trtllm:image:")]
        + f"  trtllm:recipe: {json.dumps(name)}\n"
        + f"  trtllm:serve:\n    port: {config['trtllm:serve']['port']}\n"
    )


def requirement(direct_url: str | None) -> str:
    """The requirements.txt line for this package, given pip's direct_url.json for it."""
    if not direct_url:  # It was installed from a package index.
        return f"{_NAME}=={importlib.metadata.version(_NAME)}"
    origin = json.loads(direct_url)
    url = origin["url"]
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    if "subdirectory" in origin:
        url += f"#subdirectory={origin['subdirectory']}"
    # A bare URL, since an older pip refuses `name @ git+file:///...`.
    return f"-e {url}" if origin.get("dir_info", {}).get("editable") else str(url)
