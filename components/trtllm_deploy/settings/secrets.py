"""The secrets' keys, and cleaning their values of what pasting and piping add."""

import re
from collections.abc import Collection

from .sizes import FREE_TEXT_BYTES, TEXT_BYTES, check_text
from .spelling import fold, trim

SECRETS = {
    "hfToken": "A Hugging Face token, for gated and private models.",
    "sudoPassword": "For hosts on which sudo asks. `sudoPassword-<host name>` is for one host.",
    "sshPrivateKey": "The text of a private key, where there is no key file or agent, as in CI.",
    "sshKeyPassphrase": "The passphrase of an encrypted key.",
    "apiKey": "A bearer token for the gateway: 16 or more of `A-Za-z0-9._~+/=-`. "
    "Further keys are named `apiKey-<label>`.",
    "alertWebhook": "The URL to which `monitoring` posts its alerts.",
    "alertHeartbeat": "The URL of a dead man's switch, which `monitoring` calls every minute.",
    "registryPassword": "The password or NGC key of a registry that needs a login.",
    "massedComputeToken": "A full-access API token, for hosts with `massedCompute`.",
}
_URL = r"https?://([\w.~%:-]+@)?([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?([/?][!-~]*)?"
ALERT_URLS = ("alertWebhook", "alertHeartbeat")
PER_HOST = "sudoPassword-"
DEFAULT_LABEL = "default"  # the label of the secret `apiKey`


def secret_key(typed: str) -> str | None:
    """The usual spelling of a key that names a secret."""
    if found := re.fullmatch(r"sudo[_-]?password[_-](.+)", trim(typed), re.I):
        return PER_HOST + found[1]
    if found := re.fullmatch(r"api[_-]?key[_-](.+)", trim(typed), re.I):
        return secret_of(found[1])
    return next((key for key in SECRETS if fold(key) == fold(typed)), None)


def secret_of(label: str) -> str:
    """The name of the secret that holds the API key with this label."""
    return "apiKey" if label == DEFAULT_LABEL else f"apiKey-{label}"


def api_keys(secrets: Collection[str]) -> dict[str, str]:
    """The name of each API key's secret, by label."""
    found = (name for name in sorted(secrets) if name.partition("-")[0] == "apiKey")
    return {name.partition("-")[2] or DEFAULT_LABEL: name for name in found}


def clean_secret(key: str, value: str) -> str:
    """Raise a ValueError, which never holds the value, if it cannot be what the key says."""
    check_text(value, FREE_TEXT_BYTES if key == "sshPrivateKey" else TEXT_BYTES)
    key = key.partition("-")[0]
    if key == "sshPrivateKey":
        lines = trim(value).replace("\\n", "\n").splitlines()
        if len(lines) < 3 or not re.fullmatch("-----BEGIN .*PRIVATE KEY-----", trim(lines[0])):
            raise ValueError("give the private key's text, not a path or the .pub file")
        return "".join(trim(line) + "\n" for line in lines)
    if key in ("hfToken", "apiKey", "massedComputeToken"):
        token = trim(value)
        if key == "apiKey" and not re.fullmatch(r"[A-Za-z0-9._~+/=-]{16,}", token):
            raise ValueError("use 16 or more of A-Za-z0-9._~+/=-, as from `openssl rand -hex 24`")
        if not re.fullmatch(r"[!-~]+", token):
            raise ValueError("paste the token alone, with no spaces or special characters in it")
        return token
    if key in ALERT_URLS:
        if not re.fullmatch(_URL, url := trim(value), re.ASCII):
            raise ValueError("paste one URL that starts with https:// or http://, with no spaces")
        return url
    password = value.removeprefix("\ufeff").rstrip("\r\n")
    if re.search(r"[\0\r\n]", password):
        raise ValueError("give it on one line")
    return password
