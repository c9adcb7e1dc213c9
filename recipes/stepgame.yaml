# For benchmarks/tasks.py, on StepGame. Run on 1 CPU core with bf16 instructions; global batch 8.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
use_peft: true
latent_training: readable
dtype: bfloat16
bf16: true
use_cpu: true
attn_implementation: eager  # on a CPU, bf16 sdpa is slower

dataset_name: stepgame/train.jsonl

output_dir: outputs/stepgame
max_steps: 2100
eval_strategy: "no"
per_device_eval_batch_size: 50
logging_steps: 50
save_steps: 250
