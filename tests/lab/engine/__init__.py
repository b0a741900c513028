"""A stand-in for TensorRT-LLM's server: no model, but as strict as the real one.

`serve` is trtllm-serve and `launch` is trtllm-llmapi-launch. The front end (`server`, `api` and a
module for each route) hands requests to the ranks (`worker`), which do a real MPI all-reduce.
Models load through the real Hugging Face libraries (`libraries`), and `verdicts` and `versions` say
what each version accepts and does. `memory` shares a host's GPUs between engines. `host` lists the
faults that a test can inject, and `loopback` runs an engine with no lab.
"""
