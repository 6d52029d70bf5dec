#!/usr/bin/env bash
# Train under torchrun on two nodes, each a network namespace, and compare the weights with those
# of one process. Plain SGD and no BatchNorm, so equal weights mean equal gradients. Needs root.
set -euo pipefail
work=$(mktemp -d)
train=(-m proxygen train --real digits --arch small --optimizer sgd --steps 5 --device cpu --precision float32)
export OMP_NUM_THREADS=1

trap 'ip netns delete proxygen0; ip netns delete proxygen1' EXIT
for node in 0 1; do ip netns add proxygen$node; done
ip link add link0 netns proxygen0 type veth peer name link1 netns proxygen1
for node in 0 1; do
    ip -n proxygen$node address add 10.77.0.$((node + 1))/24 dev link$node
    ip -n proxygen$node link set link$node up
    ip -n proxygen$node link set lo up
    GLOO_SOCKET_IFNAME=link$node ip netns exec proxygen$node \
        torchrun --nnodes 2 --node-rank $node --master-addr 10.77.0.1 "${train[@]}" --out "$work/two" &
done
wait %1
wait %2
python "${train[@]}" --out "$work/one"

python - "$work" <<'END'
import sys
from safetensors.torch import load_file

one, two = (load_file(f"{sys.argv[1]}/{name}/last.safetensors") for name in ("one", "two"))
difference = max((one[name] - two[name]).abs().max().item() for name in one)
print(f"The weights differ by at most {difference:.1e}.")
sys.exit(difference > 1e-5)
END
