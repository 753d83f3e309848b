#!/bin/bash
# Builds peer_replay in the current folder, on a machine with nvcc and PyTorch.
set -e
T=$(python3 -c 'import importlib.util as u; print(u.find_spec("torch").submodule_search_locations[0])')
C=$(dirname "$(dirname "$(readlink -f "$(which nvcc)")")")
g++ -O2 -std=c++17 peer_replay.cpp -o peer_replay -I"$T/include" -I"$C/include" \
  -L"$T/lib" -L"$C/lib64" -lc10_cuda -lc10 -lcudart -Wl,-rpath,"$T/lib:$C/lib64"
