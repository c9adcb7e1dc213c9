# Gives arithmetic-pythia.yaml's model exits in its latent steps. Run on 1 CPU core; global batch 16.
model_name_or_path: model_cards/arithmetic-pythia
latent_training: teacher_forced
latent_exits: true
exit_layers: [0]
teacher_weight: 0
gate_weight: 0

dataset_name: task:arithmetic
dataset_train_split: train[32000:51200]

output_dir: outputs/arithmetic-exits
max_steps: 1200
per_device_train_batch_size: 16
logging_steps: 50
save_steps: 250
