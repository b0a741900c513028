"""Runs `trtllm-deploy selftest` and `report`, and checks what holds for every run of them."""

import json
import tarfile


def selftest(lab, stack, *flags):
    done = lab.run("trtllm-deploy", "selftest", "-s", stack.name, "--json", *flags, check=False)
    assert done.stdout, done.stderr
    checks = json.loads(done.stdout)["checks"]
    assert done.returncode == (3 if having("fail", checks) else 0)
    assert all(each["remedy"] for each in checks if each["result"] == "fail")
    return checks


def having(result, checks):
    return {
        f"{each['subject']} {each['check']}": each["detail"]
        for each in checks
        if each["result"] == result
    }


def report(lab, stack):
    """The text of each file in the archive, none of which holds a canary."""
    done = lab.run("trtllm-deploy", "report", "--stack", stack.name)
    path = stack.project / done.stdout.strip()
    with tarfile.open(path) as archive:
        files = {m.name.partition("/")[2]: archive.extractfile(m).read().decode() for m in archive}
    assert path.stat().st_mode & 0o077 == 0
    path.unlink()
    lines = [line for text in [*files.values(), done.stderr] for line in text.splitlines()]
    assert [line for line in lines if "CANARY" in line] == [], "a secret was left in"
    return files
