# A longer exit tuning of SmolLM2-135M, with the skip term and later exits. Global batch 40, meant for one 80 GB GPU.
# It has not been run here. For the control, set the four exit weights to 0.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
dtype: bfloat16
num_latent_steps: 0
exit_layers: [4, 9, 14, 19, 22, 25]
exit_threshold: 0.7
use_peft: true
lora_r: 64
lora_alpha: 64

dataset_name: openai/gsm8k
dataset_config: main
dataset_train_split: train
validation_size: 200
max_length: 384
eval_generation_rows: 0

teacher_weight: 1
exit_weight: 1
skip_weight: 1
gate_weight: 0.3
decisiveness_weight: 0.01
exit_sample_size: 128

output_dir: outputs/exits-smollm2-gpu
max_steps: 520
per_device_train_batch_size: 40
per_device_eval_batch_size: 50
use_muon: true
learning_rate: 2e-3
warmup_steps: 10
bf16: true
logging_steps: 20
eval_strategy: steps
eval_steps: 65
save_steps: 130
save_total_limit: 1
seed: 0
