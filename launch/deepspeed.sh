#!/usr/bin/env bash
# The deepspeed launcher, on this node or on those of HOSTFILE. Arguments go to train.py.
#   RANKS=2 launch/deepspeed.sh --deepspeed launch/zero/stage2.json
set -euo pipefail

exec deepspeed \
  ${RANKS:+--num_accelerators "$RANKS"} \
  ${HOSTFILE:+--hostfile "$HOSTFILE"} \
  --master_port "${MASTER_PORT:-29500}" \
  "$(dirname "$0")/train.py" --engine deepspeed "$@"
