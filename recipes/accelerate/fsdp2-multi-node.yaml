# FSDP2 on several nodes. num_processes counts the GPUs of all nodes. On each node, add:
#   --machine_rank RANK --main_process_ip ADDRESS_OF_RANK_0
# output_dir must be on a file system that all nodes share.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
fsdp_config:
  fsdp_version: 2
  # true saves memory, but each of a step's passes then gathers every layer again.
  fsdp_reshard_after_forward: false
  fsdp_cpu_ram_efficient_loading: false
  fsdp_offload_params: false
