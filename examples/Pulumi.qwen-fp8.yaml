# Qwen3 8B in FP8 on one H100. It needs no token.
# To use it, copy it beside Pulumi.yaml and run `pulumi stack select --create qwen-fp8`.
config:
  trtllm:hosts:
    - name: h100
      ssh: Ubuntu@h100
  trtllm:gpu: h100
  trtllm:image: nvcr.io/nvidia/tensorrt-llm/release:1.2.1
  trtllm:model: nvidia/Qwen3-8B-FP8
