# CODI with PMPS and no step targets, through LoRA. Run on 1 CPU core with bf16; global batch 16.
# For plain CODI, add: --pmps_weight 0 --output_dir outputs/graph-distilgpt2-codi
model_name_or_path: distilbert/distilgpt2
dtype: bfloat16
attn_implementation: eager  # on a CPU, bf16 sdpa is several times slower
num_latent_steps: 4
latent_training: unrolled
use_peft: true
lora_r: 32
lora_alpha: 32

dataset_name: task:graph
dataset_train_split: train[:8000]
dataset_test_split: validation[:100]

pmps_weight: 0.5
pmps_target: embeddings
step_target_weight: 0
gate_weight: 0

output_dir: outputs/graph-distilgpt2
max_steps: 500
per_device_train_batch_size: 16
per_device_eval_batch_size: 100
use_muon: true
disable_dropout: true
learning_rate: 1.5e-3
warmup_steps: 0.03
adam_beta2: 0.98
bf16: true
use_cpu: true
logging_steps: 50
eval_strategy: steps
eval_steps: 100
save_strategy: "no"
