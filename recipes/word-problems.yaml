# For benchmarks/tasks.py, on word problems with chains in prose. Run on 1 CPU core; global batch 8.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
use_peft: true
pmps_delay: 0  # as in the recorded run; leave it out of your own

dataset_name: word_problems/train.jsonl
eval_dataset_name: word_problems/validation.jsonl

output_dir: outputs/word-problems
eval_strategy: "no"
per_device_eval_batch_size: 200
logging_steps: 50
save_steps: 100
