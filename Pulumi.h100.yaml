# TinyLlama on one H100, at 127.0.0.1:8000 on the host. Every key is described in docs/settings.md.
config:
  trtllm:hosts:
    - name: h100
      ssh: Ubuntu@h100 # an ssh_config alias, or [user@]host[:port]; note the capital U
  trtllm:gpu: h100
  trtllm:image: nvcr.io/nvidia/tensorrt-llm/release:1.2.1
  trtllm:model: TinyLlama/TinyLlama-1.1B-Chat-v1.0
  trtllm:serve:
    port: 8000
    # The KV cache takes 90% of the free GPU memory, however small the model. To leave room:
    # kvCacheFraction: 0.3
