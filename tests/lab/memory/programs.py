"""The smaller programs of a host. Each takes its process, and returns an exit status."""

import json
import re
import shutil
import zipfile

from trtllm_deploy.node.protocol import paths


def node(process):
    """The zipapp has to be in place, but the code that runs is the checkout's."""
    host = process.host
    program = host.path(process.argv[0]).resolve()
    if not zipfile.is_zipfile(program):
        return process.fail(f"python3: can't find '__main__' module in {program}")
    entry = host.path(f"/proc/{process.pid}")
    shutil.rmtree(entry, ignore_errors=True)
    (entry / "fd").mkdir(parents=True)
    (entry / "fd/3").symlink_to(program)
    (entry / "cmdline").write_text("\0".join(["python3", "-IS", *process.argv, ""]))
    process.is_node = True
    return host.module("entry").start()


def python3(process):
    """The two one-liners with which `node` is installed."""
    elevation = process.host.module("lifecycle.elevation")
    process.is_node = True
    match process.argv[1:]:
        case ["-Ic", code] if "elevation.as_user(" in code:
            return elevation.as_user("archive", json.load(process.stdin))
        case ["-I", "-c", elevation.AS_ROOT, "archive"]:
            return process.host.module("lifecycle.installation").as_root()
    raise NotImplementedError(process.argv)


def sudo(process):
    """Every user may run anything, with `host.sudo_password` if there is one."""
    host, arguments, flags = process.host, process.argv[1:], []
    while arguments[0].startswith("-"):
        flags.append(arguments.pop(0))
        if flags[-1] not in ("-k", "-n", "-S"):  # all that sudo-rs 0.2.2 has, of use to us
            return process.fail("invalid option provided")
    rules = host.read(paths.SUDOERS).replace('"', "").splitlines()
    if host.sudo_password and f"{process.user} ALL=(root) NOPASSWD: {arguments[0]}" not in rules:
        if "-n" in flags:
            return process.fail("sudo: a password is required")
        process.err.write(f"[sudo] password for {process.user}: ")
        if process.stdin.readline() != f"{host.sudo_password}\n":
            return process.fail("sudo: 1 incorrect password attempt")
    process.user, process.env = "root", {}
    return host.become(process, arguments)


def visudo(process):
    match process.argv[1:]:
        case ["-c", "-f", file]:
            text = process.stdin.read() if file == "-" else process.host.read(file)
            rule = r'([\w.-]+|"([^"\\]|\\.)+") ALL=\(root\) NOPASSWD: \S+\n'
            return 0 if re.fullmatch(f"({rule})+", text) else process.fail("syntax error")
    raise NotImplementedError(process.argv)


def gpasswd(process):
    action, user, group = process.argv[1:]
    members = process.host.groups[group]
    {"--add": members.add, "--delete": members.remove}[action](user)


def nvidia_smi(process):
    match process.argv[1:]:
        case ["--query-gpu=name,memory.total,memory.used,uuid,compute_cap", _]:
            process.say("NVIDIA H100 80GB HBM3, 81559, 0, GPU-0, 9.0")
        case ["--query-gpu=utilization.gpu,temperature.gpu,power.draw,clocks.sm", _]:
            # A test makes the GPU busy by writing a percentage there.
            load = process.host.path("/gpu-percent")
            process.say(f"{load.read_text() if load.exists() else 0}, 36, 70.1, 1980")
        case [query, _] if query.startswith("--query-compute-apps="):
            pass
        case _:
            raise NotImplementedError(process.argv)


def ssh(process):
    """The head's login on a peer, which reaches only the forced command."""
    match process.argv[1:]:
        case ["-F", _, address, *command]:
            peer = next((h for h in process.host.world.hosts if h.address == address), None)
            if not peer or not peer.reachable:
                return process.fail(f"ssh: connect to host {address}: No route to host", 255)
            env = {"SSH_ORIGINAL_COMMAND": " ".join(command)}
            done = peer.run(paths.NODE, "gate", "host", stdin=process.stdin.read(), env=env)
            process.out.write(done.stdout)
            process.err.write(done.stderr)
            return done.returncode
    raise NotImplementedError(process.argv)


def nsenter(process):
    """Runs `ss` in a container, which has a line for each port in `host.open_requests`."""
    match process.argv[1:]:
        case ["--target", pid, "--net", "ss", "-Htn", "state", "established", "sport", "=", port]:
            running = [c for c in process.host.docker.containers.values() if c.state == "running"]
            if int(pid) not in [each.process.pid for each in running]:
                return process.fail(f"nsenter: cannot open /proc/{pid}/ns/net")
            for number in range(process.host.open_requests.count(int(port[1:]))):
                process.say(f"0 0 172.18.0.2{port} 172.18.0.1:{40000 + number}")
            return 0
    raise NotImplementedError(process.argv)


def cat(process):
    for file in process.argv[1:]:
        if not process.host.path(file).exists():
            return process.fail(f"cat: {file}: No such file or directory")
        process.out.write(process.host.read(file))
    return 0


def tail(process):
    assert process.argv[1] == "-vn+1", process.argv
    found = [each for each in process.argv[2:] if process.host.path(each).exists()]
    process.out.write("\n".join(f"==> {each} <==\n{process.host.read(each)}" for each in found))
    return int(found != process.argv[2:])


def succeed(_process):
    return 0


PROGRAMS = {
    **{each.__name__: each for each in (python3, sudo, visudo, gpasswd, ssh, nsenter, cat, tail)},
    **dict.fromkeys(("true", "sync", "ss"), succeed),
    "nvidia-smi": nvidia_smi,
}
