# The control of exits-smollm2.yaml: the same tuning without the exit terms. Run on 1 H200; global batch 40.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
dtype: bfloat16
num_latent_steps: 0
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
exit_weight: 0
skip_weight: 0
gate_weight: 0
decisiveness_weight: 0

output_dir: outputs/exits-control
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
save_steps: 260
save_total_limit: 1
seed: 0
