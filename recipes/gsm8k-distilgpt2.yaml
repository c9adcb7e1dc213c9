# A short check on real rows that PMPS stays alive in unrolled training, with its defaults.
# Run on 1 CPU core with bf16; global batch 8. Plain GSM8K is too small to teach latent reasoning.
model_name_or_path: distilbert/distilgpt2
dtype: bfloat16
attn_implementation: eager  # on a CPU, bf16 sdpa is several times slower
use_peft: true
latent_training: unrolled

dataset_name: openai/gsm8k
dataset_config: main
dataset_train_split: train

output_dir: outputs/gsm8k-distilgpt2
max_steps: 100
bf16: true
use_cpu: true
