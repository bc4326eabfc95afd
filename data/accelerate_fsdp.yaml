# Full fine-tuning of an 8B model on one machine. `finetuning` launches with this file if `accelerate_config` names it,
# and sets the number of processes and the precision itself.
#
# Weights, gradients and AdamW's two moments take 16 bytes a parameter, 128 GB in all, shared out over the GPUs. By that
# arithmetic four GPUs of 80 GB, or eight of 40 GB, leave room for activations.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
machine_rank: 0
num_processes: 8
mixed_precision: bf16
dynamo_config:
  dynamo_backend: "NO"
rdzv_backend: static
same_network: true
use_cpu: false
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  # Only the first process reads the weights, so the machine needs memory for one copy.
  fsdp_cpu_ram_efficient_loading: true
  fsdp_offload_params: false
  # Checkpoints must be whole, so that each epoch is an ordinary model folder.
  fsdp_state_dict_type: FULL_STATE_DICT
