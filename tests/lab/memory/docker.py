"""Docker's command line, and the programs that run in its containers."""

import hashlib
import json
from collections import defaultdict
from dataclasses import dataclass, field

from .processes import Process

DOWN = (
    "Cannot connect to the Docker daemon at unix:///var/run/docker.sock. "
    "Is the docker daemon running?"
)
SWITCHES = {"--rm", "--detach", "--init", "--read-only", "--interactive"}
VALUED = """--name --label --pull --gpus --ipc --publish --network --ulimit --log-driver --log-opt
--env --volume --device --restart --user --cap-add --cap-drop --memory --entrypoint"""
IMAGE_BYTES = 30 * 10**9
SHORT = {"-e": "--env", "-v": "--volume"}


@dataclass
class Container:
    name: str
    image: str
    options: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    command: list[str] = field(default_factory=list)
    process: Process | None = None

    def __post_init__(self):
        self.env = dict(each.split("=", 1) for each in self.options["--env"])

    @property
    def state(self):
        return "running" if self.process and self.process.returncode is None else "exited"


class Docker:
    def __init__(self, host):
        self.host, self.running = host, True
        self.images, self._containers = set(), {}
        self.networks = {"host", "none", "bridge"}
        self.broken = set()  # images that lack layers, as in the containerd store after a bad load
        self.other_tags = {}  # by image
        self.saves_whole, self.registry_error = True, ""
        self.starts = []  # the container of every engine that was started
        self.load_seconds = 0.1
        self.commands = {"sleep": _idle, "trtllm-serve": self._engine, "mpirun": self._engine}
        self.commands |= {"true": lambda *_: 0, "bash": self._bash}

    @property
    def containers(self):
        for name, each in list(self._containers.items()):
            if each.state == "exited" and "--rm" in each.options:
                del self._containers[name]
        return self._containers

    def kill(self, name):
        self.containers[name].process.kill()

    def boot(self):
        for each in self.containers.values():
            if "always" in each.options["--restart"]:
                self._start(each)

    def __call__(self, process):
        if process.argv[1:] == ["--version"]:
            return process.say("Docker version 28.3.3")
        if not self.running:
            return process.fail(DOWN)
        match process.argv[1:]:
            case ["image", "inspect", given] if named := self._named(given):
                found = {"Architecture": "amd64", "RootFS": {"Layers": [named]}, "Config": {}}
                tags = [named, *self.other_tags.get(named, ())]
                about = {"Id": _id(named), "Size": IMAGE_BYTES, "RepoTags": tags}
                process.say(json.dumps([found | about]))
            case ["system", "df", "-v", "--format", "{{json .Images}}"]:
                process.say(json.dumps([self._usage(each) for each in sorted(self.images)]))
            case ["run", *arguments]:
                return self._run(process, arguments)
            case ["ps", "--all", *only, "--format", "{{.Names}} {{.State}}"]:
                labels = {each.removeprefix("label=") for each in only[1::2]}
                for each in self.containers.values():
                    if labels <= set(each.options["--label"]):
                        process.say(f"{each.name} {each.state}")
            case ["inspect", "--format", "{{.State.Pid}}", name]:
                if name not in self.containers:
                    return process.fail(f"Error: No such object: {name}")
                process.say(str(self.containers[name].process.pid))
            case ["network", "create", "--label", _, name] if name not in self.networks:
                self.networks.add(name)
            case ["network", "inspect" | "rm" as action, name]:
                if name not in self.networks:
                    return process.fail(f"Error response from daemon: network {name} not found")
                self.networks -= {name} if action == "rm" else set()
            case ["rename", old, new]:
                if old not in self.containers or new in self.containers:
                    return process.fail("Error response from daemon: failed to rename container")
                self._containers[new] = self._containers.pop(old)
                self._containers[new].name = new
            case ["rm", "--force", *names]:
                for name in set(names) & set(self.containers):
                    if started := self.containers.pop(name).process:
                        started.kill()
            case ["logs", "--tail", _, name] if name in self.containers:
                process.say(self.containers[name].process.out.text)
            case ["image", "inspect", image] | ["rmi", image] if image not in self.images:
                return process.fail(f"Error response from daemon: No such image: {image}")
            case ["rmi", image]:
                if any(each.image == image for each in self.containers.values()):
                    return process.fail("Error response from daemon: conflict: unable to remove")
                self.images.remove(image)
                self.broken.discard(image)
            case ["manifest", "inspect", "-v", _] | ["pull", _] if self.registry_error:
                return process.fail(self.registry_error)
            case ["manifest", "inspect", "-v", image]:
                about = {"digest": _id(image), "platform": {"architecture": "amd64"}}
                layers = [{"digest": _id(image), "size": IMAGE_BYTES // 2}]
                process.say(json.dumps({"Descriptor": about, "OCIManifest": {"layers": layers}}))
            case ["pull", image]:
                self.host.sleep(1)
                self.images.add(image)
            case ["save", *_, image] if image in self.images:
                process.say(json.dumps([image, self.saves_whole]))
            case ["load"]:
                image, whole = json.loads(process.stdin.read())
                self.images.add(image)
                (self.broken.discard if whole else self.broken.add)(image)
            case ["info", "--format", "{{json .}}"]:
                process.say(json.dumps({"DockerRootDir": "/var/lib/docker", "DriverStatus": []}))
            case ["info", "--format", "{{.DockerRootDir}}"]:
                process.say("/var/lib/docker")
            case _:
                raise NotImplementedError(process.argv)
        return 0

    def _named(self, given):
        return next((each for each in self.images if given in (each, _id(each))), None)

    def _usage(self, image):
        users = sum(each.image == image for each in self.containers.values())
        return {
            "ID": _id(image),
            "UniqueSize": f"{IMAGE_BYTES / 1e9:g}GB",
            "Containers": str(users),
        }

    def _run(self, process, arguments):
        options = defaultdict(list)
        while arguments[0].startswith("-") and (word := arguments.pop(0)) != "--":
            flag, equals, value = word.partition("=")
            flag = SHORT.get(flag, flag)
            assert flag in {*SWITCHES, *VALUED.split()}, f"The double of `docker run` has no {flag}"
            options[flag].append(value if equals or flag in SWITCHES else arguments.pop(0))
        command = [*options["--entrypoint"], *arguments[1:]]
        container = Container(options["--name"][0], arguments[0], options, command)
        if container.image not in self.images:
            return process.fail(f"docker: No such image: {container.image}", 125)
        if container.image in self.broken:
            return process.fail(f"docker: content digest {_id(container.image)}: not found", 125)
        if not self.networks.issuperset(options["--network"]):
            return process.fail(f"docker: network {options['--network'][0]} not found", 125)
        if container.name in self.containers:
            return process.fail(f'docker: The name "/{container.name}" is already in use', 125)
        for volume in options["--volume"]:  # Docker makes a folder where the source is missing
            if not (source := self.host.path(volume.partition(":")[0])).exists():
                source.mkdir(parents=True)
        self._containers[container.name] = container
        inside, shown = self._start(container), 0
        if "--interactive" in options:
            inside.stdin = process.stdin
        while "--detach" not in options:
            self.host.wait(lambda n=shown: inside.returncode is not None or inside.out.text[n:])
            shown += process.out.write(inside.out.text[shown:])
            if inside.returncode is not None:
                return inside.returncode if inside.returncode >= 0 else 128 - inside.returncode
        return 0

    def _start(self, container):
        program = self.commands[container.command[0]]
        container.process = Process(self.host, container.command, lambda p: program(p, container))
        container.process.unit = None  # it is the daemon's child, and outlives `docker run`
        return container.process

    def _bash(self, process, container):
        assert container.command[1:3] == ["-c", 'read -r && exec "$@"'], container.command
        if "\n" not in process.stdin.read():
            return 1
        return self.commands[container.command[4]](process, container)

    def _engine(self, process, container):
        """Acts as `container.env["ENGINE"]` says, which a test may also change while it runs.

        It `serves`, `crashes` or stays `silent` while loading, or `refuses` or `hangs` on requests.
        """

        def answer(method, path, body):
            mode = container.env.get("ENGINE", "serves")
            match method, path:
                case "GET", "/v1/models":
                    return 200, {"data": [{"id": model}]}
                case "GET", "/metrics" | "/health":
                    return 200, []
                case "POST", "/v1/chat/completions" | "/v1/completions":
                    reply = {"choices": [{"text": "Hi"}], "usage": {"completion_tokens": 2}}
                    return {"serves": (200, reply), "refuses": (400, {}), "hangs": None}[mode]
            raise NotImplementedError(method, path)

        command, listeners = container.command, self.host.listeners
        port = int(command[command.index("--port") + 1])
        model = command[command.index("trtllm-serve") + 1]
        self.starts.append(container)
        process.say("[TRT-LLM] [I] Loading weights")
        self.host.sleep(None if container.env.get("ENGINE") == "silent" else self.load_seconds)
        if container.env.get("ENGINE") == "crashes" or port in listeners:
            process.say("RuntimeError: the engine crashed")
            return 1
        listeners[port] = answer
        try:
            return _idle(process, container)
        finally:
            del listeners[port]


def _id(image):
    return f"sha256:{hashlib.sha256(image.encode()).hexdigest()}"


def _idle(process, _container):
    process.host.sleep(None)
