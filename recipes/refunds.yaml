# For benchmarks/tasks.py, on a reasoning model's log. Run on 2 CPU cores; global batch 8.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
use_peft: true
pmps_delay: 0  # as in the recorded run; leave it out of your own
lora_r: 8  # a quarter of the default, for a small checkpoint
lora_alpha: 8
learning_rate: 5.0e-4  # at the default, the model forgets how to copy a name that it has not seen
# For a CPU with bf16 instructions. Elsewhere, leave these four out.
dtype: bfloat16
bf16: true
use_cpu: true
attn_implementation: eager

dataset_name: task:refunds
dataset_train_split: train[:16000]
eval_dataset_name: task:refunds
dataset_test_split: validation[:300]

output_dir: outputs/refunds
max_steps: 2000
eval_strategy: "no"
per_device_eval_batch_size: 50
logging_steps: 25
save_steps: 200
