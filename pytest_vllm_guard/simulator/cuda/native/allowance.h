// Memory that a real GPU spends outside any allocation. torch/allowance.py has the figures.
#pragma once

#include <cstddef>

namespace guard {

// Bytes for each one. All are zero outside a rehearsal.
struct Rates {
  size_t kernel, communicator, connections, graph, graph_node;
};

const Rates& rates();

// Returns false, and takes nothing, if the GPU has too little left.
bool allow_for(size_t bytes);
void give_back(size_t bytes);

}  // namespace guard
