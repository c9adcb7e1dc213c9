# For benchmarks/tasks.py, on a reasoning model's log. Run on 1 CPU core; global batch 8.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
use_peft: true
lora_r: 8  # a quarter of the default, for a small checkpoint
lora_alpha: 8

dataset_name: task:refunds
dataset_train_split: train[:3200]
eval_dataset_name: task:refunds
dataset_test_split: validation[:150]

output_dir: outputs/refunds
max_steps: 400
eval_strategy: "no"
per_device_eval_batch_size: 50
logging_steps: 25
save_steps: 50
