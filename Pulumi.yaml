name: trtllm
description: A TensorRT-LLM endpoint on machines that you can SSH to
runtime:
  name: python
  options:
    toolchain: pip
    virtualenv: .venv
