# For benchmarks/tasks.py, on long calculations. Run on 1 CPU core; global batch 8.
model_name_or_path: EleutherAI/pythia-70m
use_peft: true
pmps_delay: 0  # as in the recorded run; leave it out of your own

dataset_name: task:arithmetic
dataset_train_split: train[:28500]

output_dir: outputs/arithmetic-readable
max_steps: 7000
eval_strategy: "no"
per_device_eval_batch_size: 50
logging_steps: 50
save_steps: 250
