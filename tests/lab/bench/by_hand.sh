#!/usr/bin/env bash
# The baselines that use no Pulumi, run from the controller. docs/performance.md lists what differs
# from the guide. `guide` and `floor` return once the server is launched, and the caller polls.
#
#   trust       let spark-a log in to spark-b, which both of the next two need
#   guide       the Spark guide's steps, on both nodes at once wherever it says "on both"
#   floor PORT  two `docker run`, on hosts that have the fabric, the image and the weights
#   clear       remove the containers
set -euo pipefail

name=by-hand
image=nvcr.io/nvidia/tensorrt-llm/release:1.3.0rc12
model=nvidia/Qwen3-235B-A22B-FP4
draft=Qwen3-235B-A22B-Eagle3
ports=enp1s0f1np1,enP2p1s0f1np1
run="docker run -d --name $name --gpus '\"device=all\"' --network host \
  --ulimit memlock=-1 --ulimit stack=67108864 --device /dev/infiniband:/dev/infiniband \
  -e UCX_NET_DEVICES=$ports -e NCCL_SOCKET_IFNAME=$ports -e OMPI_MCA_btl_tcp_if_include=$ports \
  -e OMPI_MCA_orte_default_hostfile=/etc/openmpi-hostfile -e OMPI_MCA_rmaps_ppr_n_pernode=1 \
  -e OMPI_ALLOW_RUN_AS_ROOT=1 -e OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 \
  -e CPATH=/usr/local/cuda/include -e TRITON_PTXAS_PATH=/usr/local/cuda/bin/ptxas \
  -v ~/.cache/huggingface/:/root/.cache/huggingface/ -v ~/.ssh:/tmp/.ssh:ro \
  -e OMPI_MCA_plm_rsh_agent=/tmp/.ssh/rsh-agent -e OMPI_MCA_oob_tcp_if_include=$ports \
  -e OMPI_MCA_hwloc_base_binding_policy=none"
serve="trtllm-llmapi-launch trtllm-serve"
flags="--backend pytorch --tp_size 2 --max_num_tokens 1024 --host 0.0.0.0"

on() { ssh -o BatchMode=yes "$@"; }

both() { # COMMAND [ARGUMENTS...]: runs COMMAND HOST ARGUMENTS for the two nodes, side by side
  "$1" spark-b "${@:2}" &
  "$1" spark-a "${@:2}"
  wait $!
}

inside() { on spark-a "docker exec -i $name bash -c $(printf %q "$1")"; }

add_agent() { # The lab's image has no sshd, so mpirun gets in by way of the host's.
  on "$1" 'cat >.ssh/rsh-agent && chmod +x .ssh/rsh-agent' <<AGENT
#!/bin/bash
exec ssh -i /tmp/.ssh/id_ed25519 -o StrictHostKeyChecking=accept-new "nvidia@\$1" \\
  "docker exec -i $name bash -c \$(printf %q "\${*:2}")"
AGENT
}

add_fabric() {
  local first=12
  if [ "$1" = spark-b ]; then first=13; fi
  on "$1" 'sudo install -m 600 /dev/stdin /etc/netplan/40-cx7.yaml && sudo netplan apply' <<YAML
network:
  version: 2
  ethernets:
    enp1s0f1np1: {addresses: [192.168.200.$first/24]}
    enP2p1s0f1np1: {addresses: [192.168.200.$((first + 2))/24]}
YAML
}

trust() {
  on spark-a 'ssh-keygen -q -t ed25519 -N "" -f .ssh/id_ed25519 && cat .ssh/id_ed25519.pub' |
    on spark-b 'cat >>.ssh/authorized_keys'
  both add_agent
  both on 'printf "%s\n" 192.168.200.12 192.168.200.13 >openmpi-hostfile'
}

guide() {
  both on 'sudo usermod -aG docker nvidia'
  both add_fabric
  both on "$run --rm $image sleep infinity"
  both on "docker cp openmpi-hostfile $name:/etc/openmpi-hostfile"
  inside "mpirun -np 2 hostname"
  inside "mpirun -np 2 hf download nvidia/$draft --local-dir /opt/$draft/"
  inside "mpirun -np 2 hf download $model"
  inside "cat >/tmp/options.yml" <<YAML
enable_attention_dp: false
disable_overlap_scheduler: false
enable_autotuner: false
enable_chunked_prefill: false
cuda_graph_config: {max_batch_size: 1}
speculative_config: {decoding_type: Eagle, max_draft_len: 3, speculative_model_dir: /opt/$draft/}
kv_cache_config: {free_gpu_memory_fraction: 0.9, enable_block_reuse: false}
YAML
  inside "setsid mpirun -x CPATH -x TRITON_PTXAS_PATH $serve $model $flags --port 8355 \
    --extra_llm_api_options /tmp/options.yml </dev/null >/proc/1/fd/1 2>&1 &"
}

floor() {
  local weights="/root/.cache/huggingface/hub/models--${model/\//--}/snapshots/*"
  on spark-b "$run $image sleep infinity"
  on spark-a "$run -v ~/openmpi-hostfile:/etc/openmpi-hostfile:ro $image \
    bash -c 'exec mpirun $serve $weights $flags --port $1'"
}

case $1 in
  trust) trust ;;
  guide) guide ;;
  floor) floor "$2" ;;
  clear) both on "docker rm -f $name" ;;
  *) echo "No such verb: $1" >&2 && exit 2 ;;
esac
