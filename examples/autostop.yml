# A GitHub Actions workflow that destroys the stack `rented` after an hour with no request.
# Copy it to .github/workflows/ in your project. It needs:
# - the stack's state in a backend that the job can reach, and its stack file in the repository;
# - the stack's `sshPrivateKey`, set before the VM is launched, with which the job logs in.
# The job fails, and GitHub tells you, if it cannot tell whether the stack is idle.
name: Autostop

on:
  schedule:
    - cron: "7,22,37,52 * * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: autostop

jobs:
  autostop:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    env:
      PULUMI_BACKEND_URL: s3://your-bucket # with that cloud's credentials
      PULUMI_CONFIG_PASSPHRASE: ${{ secrets.PULUMI_CONFIG_PASSPHRASE }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: pulumi/actions@v6
      - run: python -m venv .venv && .venv/bin/pip install --requirement requirements.txt
      - run: .venv/bin/trtllm-deploy autostop --stack rented --idle-minutes 60 --yes
