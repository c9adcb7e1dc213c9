# For benchmarks/tasks.py, on a reasoning model's log. Run only at toy size, on 1 CPU core; global batch 8.
model_name_or_path: EleutherAI/pythia-70m
use_peft: true

dataset_name: task:refunds
dataset_train_split: train[:3200]
eval_dataset_name: task:refunds
dataset_test_split: validation[:40]

output_dir: outputs/refunds
max_steps: 400
eval_strategy: "no"
logging_steps: 50
