# DDP on one node. Set num_processes to its number of GPUs, here or with --num_processes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
