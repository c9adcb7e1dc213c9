# For benchmarks/tasks.py, on bAbI task 19. Run on 1 CPU core; global batch 8.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
use_peft: true

dataset_name: qa19_train.jsonl

output_dir: outputs/babi
max_steps: 600
eval_strategy: "no"
per_device_eval_batch_size: 50
logging_steps: 25
save_steps: 100
