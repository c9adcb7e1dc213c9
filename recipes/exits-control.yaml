# The control of exits-smollm2.yaml: the same tuning without the exit terms. Run on 1 CPU core; global batch 4.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
dtype: float32
num_latent_steps: 0
use_peft: true
lora_r: 32
lora_alpha: 64

dataset_name: openai/gsm8k
dataset_config: main
dataset_train_split: train
validation_size: 200
eval_generation_rows: 0

teacher_weight: 1
gate_weight: 0
decisiveness_weight: 0

output_dir: outputs/exits-control
max_steps: 500
per_device_train_batch_size: 4
learning_rate: 1e-3
use_muon: false
disable_dropout: false
adam_beta2: 0.999
warmup_steps: 10
use_cpu: true
logging_steps: 20
save_steps: 50
save_total_limit: 1
seed: 0
