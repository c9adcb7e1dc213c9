# Exit-tunes SmolLM2-135M on whole GSM8K solutions, with no latents. Run on 1 CPU core with bf16; global batch 4.
# exits-control.yaml is the same tuning without the exit terms.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
dtype: bfloat16
attn_implementation: eager  # on a CPU, bf16 sdpa is several times slower
num_latent_steps: 0
exit_layers: [5, 11, 17]
use_peft: true
lora_r: 32
lora_alpha: 64

dataset_name: openai/gsm8k
dataset_config: main
dataset_train_split: train
validation_size: 200
eval_generation_rows: 0

teacher_weight: 1
exit_weight: 0.3
gate_weight: 0.3
decisiveness_weight: 0.01
exit_sample_size: 48

output_dir: outputs/exits-smollm2
max_steps: 400
per_device_train_batch_size: 4
learning_rate: 1e-3
warmup_steps: 10
bf16: true
use_cpu: true
logging_steps: 20
save_steps: 50
save_total_limit: 1
seed: 0
