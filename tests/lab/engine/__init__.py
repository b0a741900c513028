"""A stand-in for TensorRT-LLM's server: no model, but as strict as the real one.

`serve` is trtllm-serve and `launch` is trtllm-llmapi-launch. The front end (`api`, `chat`,
`completions`) hands each request to the ranks (`worker`), which do a real MPI all-reduce.
`host` lists the faults that a test can inject.
"""
