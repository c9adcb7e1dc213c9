# FSDP2 on one node. Set num_processes to its number of GPUs, here or with --num_processes.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 2
fsdp_config:
  fsdp_version: 2
  # true saves memory, but each of a step's passes then gathers every layer again.
  fsdp_reshard_after_forward: false
  fsdp_cpu_ram_efficient_loading: false
  fsdp_offload_params: false
