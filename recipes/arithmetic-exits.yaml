# Gives arithmetic.yaml's readable model exits in its latents. Run on 1 CPU core; global batch 8.
model_name_or_path: outputs/arithmetic-readable/latent
latent_exits: true
# The first layer whose output holds the next operation. After layer 0, hardly any latent exits.
exit_layers: [3]
chunk_threshold: 0.9
# Only the exit learns, so the full rate can spoil nothing.
answer_weight: 0
chunk_weight: 0
pmps_weight: 0
gate_weight: 0
learning_rate: 4.7e-4

dataset_name: task:arithmetic
dataset_train_split: train[32000:38100]

output_dir: outputs/arithmetic-readable/exits
max_steps: 700
eval_strategy: "no"
eval_generation_rows: 50
per_device_eval_batch_size: 50
logging_steps: 50
save_steps: 250
