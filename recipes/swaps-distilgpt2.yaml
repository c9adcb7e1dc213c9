# Unrolled training with its defaults, on a task in English. Run on 1 CPU core with bf16; global batch 16.
model_name_or_path: distilbert/distilgpt2
dtype: bfloat16
attn_implementation: eager  # on a CPU, bf16 sdpa is several times slower
use_peft: true
latent_training: unrolled
gate_weight: 0  # saves time; the gates do not move the backbone

dataset_name: task:swaps
dataset_train_split: train[:16000]
dataset_test_split: validation[:100]

output_dir: outputs/swaps-distilgpt2
max_steps: 1000
per_device_train_batch_size: 16
per_device_eval_batch_size: 50
bf16: true
use_cpu: true
logging_steps: 25
eval_strategy: steps
eval_steps: 200
save_steps: 100
save_total_limit: 1
