"""Every command that the product prints can be pasted, and then acts on the stack in hand."""

import re

import pytest

from lab import remedies
from trtllm_deploy.node.protocol.errors import pasteable

# These act on no stack, or are given one that is not the stack in hand.
STACKLESS = re.compile(r"trtllm-deploy (init|--version)|pulumi (login|stack select)|--stack")


@pytest.mark.parametrize(
    ("message", "printed"),
    [
        (
            "Run `pulumi up`, then `pulumi up --refresh`.",
            "Run `pulumi up @`, then `pulumi up --refresh @`.",
        ),
        ("`A='b c' B=1 pulumi up`", "`A='b c' B=1 pulumi up @`"),
        ("`pulumi config set --secret key < KEY`", "`pulumi config set --secret key @ < KEY`"),
        ("`pulumi up --stack other`", "`pulumi up --stack other`"),
        (
            "`sudo /usr/lib/trtllm-deploy/node uninstall`",
            "`sudo /usr/lib/trtllm-deploy/node uninstall`",
        ),
    ],
)
def test_the_flag_goes_where_a_shell_gives_it_to_the_command(message, printed):
    once = pasteable(message, "acme/my team")
    assert once == pasteable(once, "acme/my team") == printed.replace("@", "--stack 'acme/my team'")
    assert pasteable(message, None) == message


def test_every_command_in_backticks_gets_the_stack():
    found = remedies.find(r"`(?:\S+=\S+ )*(?:pulumi|trtllm-deploy) [^`]*`")
    plain = [each.replace(remedies.VARIABLE, "X") for each in found if not STACKLESS.search(each)]
    assert [each for each in plain if " --stack team" not in pasteable(each, "team")] == []


def test_no_command_is_left_out_of_backticks():
    names = "|".join(each.stem for each in (remedies.PACKAGE / "cli").glob("[a-z]*"))
    command = re.compile(
        rf"(?:pulumi (?:up|preview|refresh|destroy|config)|trtllm-deploy (?:{names})) .+"
    )
    bare = [
        (file, each)
        for file, text in remedies.messages()
        for each in command.findall(re.sub("`[^`]*`", "", text))
    ]
    assert [each for each in bare if not STACKLESS.search(each[1])] == []


def test_the_program_and_the_providers_speak_only_through_the_modules_that_add_the_stack():
    through_pulumi = remedies.calls(r"pulumi\.log\.\w+|(pulumi\.)?RunError")
    assert {file for file, _, _ in through_pulumi} == {"_steps/console.py"}
    printing = remedies.calls("print", "providers/", "_steps/", "plan/", "settings/", "vendors/")
    assert {file for file, _, _ in printing} == {"providers/base.py"}


def test_the_command_prints_no_remedy_by_itself():
    printed = remedies.calls("print", "cli/", "inference/")
    assert [each for each in printed if pasteable(each[2], "team") != each[2]] == []
