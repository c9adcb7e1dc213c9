# The control of chain-distilgpt2.yaml: the same rows and updates, with answers only. Run on 1 CPU core in fp32; global batch 64.
model_name_or_path: distilbert/distilgpt2
num_latent_steps: 0
cue: " =>"
use_peft: true
lora_r: 64
lora_alpha: 64

dataset_name: task:chain3
dataset_train_split: train[:64000]
dataset_test_split: validation[:200]

answer_weight: 1
teacher_weight: 0
distill_weight: 0
pmps_weight: 0
step_target_weight: 0
gate_weight: 0
decisiveness_weight: 0
exit_weight: 0
skip_weight: 0
halt_weight: 0

output_dir: outputs/chain-distilgpt2-control
max_steps: 1000
per_device_train_batch_size: 64
per_device_eval_batch_size: 100
disable_dropout: true
use_muon: true
learning_rate: 2e-3
warmup_steps: 20
adam_beta2: 0.98
use_cpu: true
logging_steps: 50
eval_strategy: steps
eval_steps: 100
save_steps: 100
save_total_limit: 1
seed: 0
