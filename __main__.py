"""Deploys the selected stack. Its settings are in Pulumi.<stack>.yaml."""

import pulumi

from trtllm_deploy import deploy, read_settings

settings, secrets = read_settings()
for name, value in deploy(settings, secrets).items():
    pulumi.export(name, value)
