# One model split over the two H100s of one host.
# To use it, copy it beside Pulumi.yaml and run `pulumi stack select --create h100-tp2`.
config:
  trtllm:hosts:
    - name: h100
      ssh: Ubuntu@h100
  trtllm:gpu: h100
  trtllm:gpusPerHost: 2
  trtllm:image: nvcr.io/nvidia/tensorrt-llm/release:1.2.1
  trtllm:model: nvidia/Qwen3-8B-FP8
  trtllm:serve:
    tensorParallel: 2
