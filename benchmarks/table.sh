#!/usr/bin/env bash
# Prints the figures of docs/benchmarks.md, in its order.  Usage: benchmarks/table.sh gsm8k.jsonl
set -euo pipefail
data=$(realpath "${1:?give a JSON Lines file of questions and answers}")
cd "$(dirname "$0")"

python gradients.py --shapes smollm2
python gradients.py --shapes llama-1b --dtypes bf16 --works norm clipping layers updates --rounds 9
python gradients.py --shapes lora 10000-tiny --dtypes mixed --works norm updates
python gradients.py --shapes smollm2 --dtypes bf16 --works norm layers --ranks 2
python gradients.py --shapes 700-tiny --dtypes fp32 --works norm --ranks 2 --rounds 45
python pipeline.py

python whole_step.py "$data" --recipes lora_finetune_single_device full_finetune_distributed
full=(python whole_step.py "$data" --recipes full_finetune_single_device)
"${full[@]}" --start-up
"${full[@]}" --both dataset.packed=True tokenizer.max_seq_len=512 batch_size=2
"${full[@]}" --dtype bf16 --steps 8 --rounds 2
"${full[@]}" --dtype bf16 --steps 8 --rounds 2 --all-on
"${full[@]}" --dtype bf16 --ours update_rounding=stochastic
python ppo.py "$data" --dtype fp32 --rounds 1

"${full[@]}" --monitoring --steps 12
# DeepSpeed and the frameworks log to the standard output.
torchrun --standalone --nproc_per_node 2 trainer.py "$data" --steps 3 | grep '^| '
python frameworks.py "$data" | grep '^| '

python checkpoints.py "$data"
python reader.py "$data"
python samples.py --scale 10000000
python logging_cost.py
python report.py
