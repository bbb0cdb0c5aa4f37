# A tiny Llama learns short stories from scratch, on a CPU, with nothing to download.
# One sample is corrupted, for the spike guard to find.
#
#   tune run --nproc_per_node 2 full_finetune_distributed --config gradnorm/demo
#   gradnorm report outputs/demo

output_dir: outputs/demo

clip_grad_norm: 1.0
log_grad_norm: True
log_layer_norms: True
log_optimizer_metrics: True
log_noise_scale: True
on_grad_spike: skip
store_sample_text: True

model:
  _component_: torchtune.models.llama3_2.llama3_2
  vocab_size: 128
  num_layers: 2
  num_heads: 4
  num_kv_heads: 2
  embed_dim: 64
  intermediate_dim: 192
  max_seq_len: 256
checkpointer:
  _component_: torchtune_gradnorm.demo.RandomStart
  model: ${model}
  output_dir: ${output_dir}
resume_from_checkpoint: False

tokenizer:
  _component_: torchtune_gradnorm.demo.AsciiTokenizer
  max_seq_len: 256
dataset:
  _component_: torchtune_gradnorm.demo.stories
  size: 1600
  corrupted: [1234]
  packed: False
dataset_val:
  _component_: torchtune_gradnorm.demo.stories
  size: 50
  seed: 1
run_val_every_n_steps: 20
seed: 0
shuffle: True

epochs: 1
max_steps_per_epoch: null
batch_size: 4
gradient_accumulation_steps: 1
loss:
  _component_: torchtune.modules.loss.CEWithChunkedOutputLoss
optimizer:
  _component_: torch.optim.AdamW
  lr: 3e-3
  fused: True
lr_scheduler:
  _component_: torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup
  num_warmup_steps: 10

device: cpu
dtype: fp32
metric_logger:
  _component_: torchtune.training.metric_logging.DiskLogger
  log_dir: ${output_dir}/logs
log_every_n_steps: 1
