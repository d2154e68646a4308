#!/usr/bin/env bash
# One node, one rank for each GPU. Arguments go to train.py.
#   RANKS=4 launch/one_node.sh --engine hsdp
set -euo pipefail

exec torchrun --standalone --nproc-per-node "${RANKS:-auto}" "$(dirname "$0")/train.py" "$@"
