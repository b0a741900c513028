"""scripts/preview, on stack files as their owners leave them."""

import subprocess
from pathlib import Path

from lab.previews import without_secrets

CHECKOUT = Path(__file__).resolve().parents[2]
SECRETS = """\
  trtllm:hfToken:
    secure: v1:AAAAAAAAAAAAAAAA:bm90IG91cnMgdG8gb3Blbg==
  trtllm:sshPrivateKey: {secure: "v1:AAAAAAAAAAAAAAAA:bm9yIGlzIHRoaXM="}
  trtllm:sudoPassword-h100:
    secure: v1:AAAAAAAAAAAAAAAA:bm9yIHRoaXM=
encryptionsalt: v1:AAAAAAAAAAA=:v1:AAAAAAAAAAAAAAAA:c29tZW9uZSBlbHNlJ3M=
"""


def test_secrets_need_no_passphrase_and_mistakes_still_fail(tmp_path):
    shipped = without_secrets(CHECKOUT / "Pulumi.h100.yaml")
    files = {
        tmp_path / "Pulumi.mine.yaml": "\ufeff" + (shipped + SECRETS).replace("\n", "\r\n"),
        tmp_path / "Pulumi.typo.yaml": shipped + "  trtllm:modle: x\n",
        tmp_path / "Pulumi.broken.yaml": "config: [",
    }
    for file, text in files.items():
        file.write_bytes(text.encode())

    done = subprocess.run([CHECKOUT / "scripts/preview", *files], capture_output=True, text=True)

    assert done.returncode == 1
    assert done.stderr.endswith("failed for Pulumi.typo.yaml, Pulumi.broken.yaml.\n"), done.stdout
    assert "did you mean model?" in done.stdout
    assert {file: file.read_bytes().decode() for file in tmp_path.iterdir()} == files
