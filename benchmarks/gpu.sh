#!/usr/bin/env bash
# The CUDA tests and the main rows, as a table to paste.  Usage: benchmarks/gpu.sh [gsm8k.jsonl]
set -uo pipefail
device=${DEVICE:-cuda}
data=${1:+$(realpath "$1")}
cd "$(dirname "$0")/.."

python - "$device" <<'PYTHON' || exit
import sys, torch
if sys.argv[1] == "cuda" and not torch.cuda.is_available():
    sys.exit("error: torch finds no GPU; install its CUDA build, on a machine that has one.")
cards = [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())]
print(f"torch {torch.__version__} on {', '.join(cards) or 'the CPU'}\n")
PYTHON

pytest --quiet --tb=short --disable-warnings -rf --numprocesses auto --maxprocesses 12 tests/test_cuda*.py
status=$?

for triton in 0 1; do
  printf '\nTORCHTUNE_GRADNORM_TRITON=%s\n\n| Input | Work | Ours | Peer | Peer | Peer |\n|---|---|---|---|---|---|\n' $triton
  TORCHTUNE_GRADNORM_TRITON=$triton python benchmarks/gradients.py --device "$device" --shapes ${SHAPES:-smollm2 llama-1b lora} \
    --dtypes bf16 --rounds 15 || status=1
done

if [[ $data ]]; then
  printf '\n| Step | Ours | Stock | Ratio |\n|---|---|---|---|\n'
  python benchmarks/whole_step.py "$data" --device "$device" --dtype bf16 --batch-size "${BATCH:-16}" --steps "${STEPS:-40}" \
    --model "${MODEL:-llama-1b}" --recipes full_finetune_single_device || status=1
fi
exit $status
