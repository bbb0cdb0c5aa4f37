#!/usr/bin/env bash
# Prints the table of docs/benchmarks.md.  Usage: benchmarks/table.sh gsm8k.jsonl
set -euo pipefail
data=$(realpath "${1:?give a JSON Lines file of questions and answers}")
cd "$(dirname "$0")"

echo "| Input | Work | Ours | Speed beside others |"
echo "|---|---|---|---|"

python gradients.py --shapes smollm2
python gradients.py --shapes llama-1b --dtypes fp32 --works norm clipping layers --rounds 9
python gradients.py --shapes llama-1b --dtypes bf16 --works norm clipping layers updates --rounds 9
python gradients.py --shapes lora 10000-tiny embedding --dtypes mixed --works norm function updates
python gradients.py --shapes smollm2 --dtypes bf16 --works norm --threads 1
python gradients.py --shapes smollm2 llama-1b --dtypes bf16 --works norm layers --ranks 2 --rounds 9
python gradients.py --shapes 700-tiny --dtypes fp32 --works norm function --ranks 2 --rounds 45
python gradients.py --shapes 700-tiny --dtypes fp32 --works norm --ranks 4 --rounds 45

one_device=(python whole_step.py "$data" --recipes full_finetune_single_device)
"${one_device[@]}" --all-on --start-up --steps 8 --rounds 2
"${one_device[@]}" --all-on --checkpointing
python whole_step.py "$data"
"${one_device[@]}" --monitoring --steps 20

for stage in 1 2 3; do
  # DeepSpeed logs to the standard output.
  torchrun --standalone --nproc_per_node 2 trainer.py "$data" --stage $stage --steps 3 | grep '^| '
done
python frameworks.py "$data" | grep '^| '
python logging_cost.py
python report.py
