# Exit-tunes SmolLM2-135M on whole GSM8K solutions, with no latents. Run on 1 CPU core; global batch 4.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
dtype: float32
num_latent_steps: 0
exit_layers: [3, 11, 19, 23, 26]
exit_vocab_size: 4096
exit_threshold: 0.7
use_peft: true
lora_r: 32
lora_alpha: 64

dataset_name: openai/gsm8k
dataset_config: main
dataset_train_split: train
validation_size: 200
eval_generation_rows: 0

teacher_weight: 1
exit_weight: 0.6
skip_weight: 0.7
gate_weight: 0.3
decisiveness_weight: 0.01
exit_sample_size: 128

output_dir: outputs/exits-smollm2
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
