# Exits in the latent steps of arithmetic-pythia.yaml's model. Run on 1 CPU core; global batch 16.
model_name_or_path: outputs/arithmetic
latent_exits: true
exit_layers: [1, 2]
gate_weight: 0

dataset_name: task:arithmetic
dataset_train_split: train[32000:41600]

output_dir: outputs/arithmetic-exits
max_steps: 600
per_device_train_batch_size: 16
logging_steps: 25
save_steps: 200
