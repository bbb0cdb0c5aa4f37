output_dir: format_2
model:
  _component_: torchtune.models.llama3_2.llama3_2
  scale_factor: 1
  vocab_size: 131
  num_layers: 1
  num_heads: 2
  num_kv_heads: 1
  embed_dim: 8
  intermediate_dim: 8
  max_seq_len: 256
checkpointer:
  _component_: torchtune_gradnorm.demo.RandomStart
  model: ${model}
  seed: 0
  output_dir: ${output_dir}
tokenizer:
  _component_: torchtune_gradnorm.demo.AsciiTokenizer
  max_seq_len: 256
dataset:
  _component_: parts.dataset
  size: 12
  poisoned:
  - 1
loss:
  _component_: parts.PoisonedLoss
optimizer:
  _component_: torch.optim.AdamW
  lr: 0.001
  eps: 0.0001
  fused: true
metric_logger:
  _component_: torchtune.training.metric_logging.DiskLogger
  log_dir: ${output_dir}/logs
device: cpu
dtype: fp32
seed: 0
shuffle: false
epochs: 2
max_steps_per_epoch: null
batch_size: 2
gradient_accumulation_steps: 1
resume_from_checkpoint: false
optimizer_in_bwd: false
compile: false
enable_activation_checkpointing: false
log_noise_scale: true
grad_stats_by: block
clip_grad_norm: 1.0
lr_scheduler:
  _component_: torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup
  num_warmup_steps: 2
log_layer_norms: true
log_optimizer_metrics: true
