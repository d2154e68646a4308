#!/usr/bin/env bash
# Run this on every node, each with its own NODE_RANK. Arguments go to train.py.
#   NODES=2 NODE_RANK=0 MASTER_ADDR=node0 launch/many_nodes.sh --engine hsdp --batch-size 64
set -euo pipefail

exec torchrun \
  --nnodes "${NODES:?set it to the number of nodes}" \
  --node-rank "${NODE_RANK:?set it to the number of this node, from 0}" \
  --master-addr "${MASTER_ADDR:?set it to the address of node 0}" \
  --master-port "${MASTER_PORT:-29500}" \
  --nproc-per-node "${RANKS:-auto}" \
  "$(dirname "$0")/train.py" "$@"
