"""What a host learns from the model hub, and what it says when the hub refuses."""

import http.server
import socket
import threading

import pytest

from lab.hub import FINE_GRAINED_TOKEN, GATED, TAG, TAGGED, TOKEN, TOKEN_WITHOUT_ACCESS, Trouble
from trtllm_deploy.node import protocol
from trtllm_deploy.node.artifacts import cache, hub
from trtllm_deploy.node.hub import Client, web
from trtllm_deploy.node.protocol.errors import Absent, Failure

pytestmark = pytest.mark.usefixtures("claimed_home")


@pytest.mark.parametrize("revision", ["main", TAG])
def test_a_revision_resolves_to_its_commit_and_file_sizes(model_hub, revision):
    commit, files = model_hub.hub.snapshot(TAGGED, revision)
    sizes = {name: file.size for name, file in files.items()}
    listed = hub.listing(protocol.Source(TAGGED, revision), model_hub.access())
    assert listed == protocol.Manifest(TAGGED, commit, sizes)


def test_the_other_copies_of_gpt_oss_are_left_out(model_hub):
    _, files = model_hub.hub.snapshot("openai/gpt-oss-20b")
    listed = hub.listing(protocol.Source("openai/gpt-oss-20b"), model_hub.access())
    assert files.keys() - listed.files.keys() == {
        "metal/model.bin",
        "original/config.json",
        "original/model.safetensors",
    }


def test_another_format_is_left_out_only_where_there_are_safetensors():
    old = ["config.json", "modeling.py", "tokenizer.model", "pytorch_model.bin"]
    assert hub.needed(old) == old
    assert hub.needed([*old, "model.safetensors"]) == [*old[:3], "model.safetensors"]


@pytest.mark.parametrize(
    ("source", "token", "said"),
    [
        (protocol.Source(GATED), "", "gated and there is no token.*hfToken"),
        (protocol.Source(GATED), TOKEN_WITHOUT_ACCESS, "token does not open it. Accept its terms"),
        (protocol.Source(GATED), FINE_GRAINED_TOKEN, "fine-grained.*settings/tokens"),
        (protocol.Source(GATED), "hf_expired", "rejects the token `hfToken`"),
        (protocol.Source("lab/Bad-Path"), "", "'../../outside' .* not a usable path"),
        (protocol.Source("org/typo"), "", "no model org/typo. Check its spelling"),
        (protocol.Source("org/typo"), TOKEN, "no model org/typo. Check its spelling"),
        (protocol.Source("org/private"), "hf_expired", "rejects the token"),
        (protocol.Source(TAGGED, "refs/pr/1"), "", "no revision 'refs/pr/1'"),
        (protocol.Source(TAGGED, "a" * 40), "", "Set `revision` to a commit that the hub still"),
    ],
)
def test_a_refusal_names_the_cause_and_never_the_token(model_hub, source, token, said):
    with pytest.raises(Failure, match=said) as refusal:
        hub.listing(source, model_hub.access(token))
    assert not isinstance(refusal.value, Absent)
    assert "hf_" not in str(refusal.value)


def test_the_stacks_token_wins_over_the_one_on_the_host(model_hub):
    cache.home().mkdir(parents=True)
    (cache.home() / "token").write_text(f"{TOKEN}\n")
    assert hub.listing(protocol.Source(GATED), model_hub.access()).model == GATED
    with pytest.raises(Failure, match="does not open it"):
        hub.listing(protocol.Source(GATED), model_hub.access(TOKEN_WITHOUT_ACCESS))


@pytest.mark.parametrize("stale", ["hf_revoked", "two\nlines"])
def test_a_stale_token_on_the_host_gets_a_warning_or_is_named_as_the_cause(model_hub, stale):
    cache.home().mkdir(parents=True)
    (cache.home() / "token").write_text(stale)
    client = hub.client(model_hub.access())
    assert client.files(protocol.Source(TAGGED)).model == TAGGED
    assert "huggingface/token, so it was not used" in client.warnings[0]
    with pytest.raises(Failure, match=r"rejects the token in .*huggingface/token"):
        hub.listing(protocol.Source(GATED), model_hub.access())


def test_a_mirror_without_sizes_is_listed_through_every_page_of_its_tree(model_hub):
    source, access = protocol.Source("openai/gpt-oss-20b"), model_hub.access()
    mirror = protocol.Hub("", {"HF_ENDPOINT": access.env["HF_ENDPOINT"] + "/mirror/"})
    listed = Client(mirror).files(source)
    assert listed == Client(access).files(source)
    assert "original/model.safetensors" in listed.files


def test_a_small_file_of_a_gated_model_is_read_through_the_hubs_own_redirect(model_hub):
    client = Client(model_hub.access(TOKEN))
    manifest = client.files(protocol.Source(GATED))
    assert '"model_type": "llama"' in client.read(manifest, "config.json")
    assert client.read(manifest, "hf_quant_config.json") == ""


def test_a_file_named_as_macos_names_a_screenshot_does_not_refuse_the_model(model_hub):
    name = "Screenshot at 1.00.00\u202fPM.png"
    files = model_hub.hub.snapshot(TAGGED)[1]
    files[name] = files["config.json"]
    assert name in Client(model_hub.access()).files(protocol.Source(TAGGED)).files


def test_a_redirect_that_leaves_a_name_unescaped_is_followed():
    class Mirror(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(302 if self.path == "/" else 200)
            self.send_header("Location", "/a b é?sign=%2F+".encode().decode("latin-1"))
            self.end_headers()
            self.wfile.write(self.path.encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Mirror) as mirror:
        threading.Thread(target=mirror.serve_forever, args=[0.01], daemon=True).start()
        reply = web.request(f"http://127.0.0.1:{mirror.server_port}/", {})
        assert web.body(reply) == b"/a%20b%20%C3%A9?sign=%2F+"
        mirror.shutdown()


def test_a_wait_that_is_too_long_is_reported_at_once(model_hub):
    model_hub.hub.troubles.append(Trouble("revision", "429", amount=200))
    with pytest.raises(Absent, match=r"answered 429. Try again in 201 s.*hfToken"):
        hub.listing(protocol.Source(TAGGED), model_hub.access())


def test_a_hub_that_is_out_of_reach_is_absent(model_hub):
    model_hub.shutdown()
    model_hub.server_close()
    with pytest.raises(Absent, match=r"127\.0\.0\.1 cannot be reached.*HTTPS_PROXY"):
        hub.listing(protocol.Source(TAGGED), model_hub.access())


@pytest.mark.parametrize(
    "exempt",
    [
        "",
        "127.0.0.1",
    ],
)
def test_the_proxy_is_used_unless_the_mirror_is_exempt(model_hub, exempt):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        env = {"HTTPS_PROXY": f"http://127.0.0.1:{proxy.getsockname()[1]}", "NO_PROXY": exempt}
        with pytest.raises(Absent):  # neither speaks TLS
            web.request(f"https://127.0.0.1:{model_hub.server_port}/", env, seconds=0.1)
        proxy.setblocking(False)
        if exempt:
            with pytest.raises(BlockingIOError):
                proxy.accept()
        else:
            proxy.accept()[0].close()
