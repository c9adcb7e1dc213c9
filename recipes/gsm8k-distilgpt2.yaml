# A short check on real rows, with the default terms: the losses fall, and accuracy stays near zero.
# Run on 1 CPU core with bf16; global batch 4. Plain GSM8K is too small to teach latent reasoning.
model_name_or_path: distilbert/distilgpt2
dtype: bfloat16
attn_implementation: eager  # on a CPU, bf16 sdpa is several times slower
pmps_options: {num_prototypes: 24}
num_latent_steps: 6
use_peft: true
lora_r: 32

dataset_name: openai/gsm8k
dataset_config: main
dataset_train_split: train
validation_size: 32

position_bias_start: 10
position_bias_ratio: 0.5

output_dir: outputs/gsm8k-distilgpt2
max_steps: 100
per_device_train_batch_size: 4
learning_rate: 1e-3
use_muon: false
disable_dropout: false
adam_beta2: 0.999
warmup_steps: 5
bf16: true
use_cpu: true
logging_steps: 10
save_steps: 50
save_total_limit: 1
seed: 0
