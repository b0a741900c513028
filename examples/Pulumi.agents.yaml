# A coding model on one H100, for Claude Code, Codex and OpenCode.
# After `up`, start your client: trtllm-deploy launch claude --stack agents
config:
  trtllm:hosts:
    - name: h100
      ssh: Ubuntu@h100
  trtllm:gpu: h100
  trtllm:models:
    - name: coder
      recipe: qwen3-coder-30b
      contextLength: 131072
  trtllm:gateway:
    agents: true # the Anthropic and Responses APIs, and the fields that these clients send
