// Divides GEMMs into tasks for the threads. No division changes a result's bits.
#pragma once

#include <vector>

#include "linear/problem.h"

namespace backend_plugin {

struct GemmTask {
  int block;
  int first_panel;
  int end_panel;
};

struct GemmDivision {
  int threads;
  std::vector<Product> blocks;  // each has some rows of one product
  std::vector<GemmTask> tasks;  // to be taken in this order
};

GemmDivision divide_gemms(const MatrixShape& shape, const std::vector<Product>& products);

}  // namespace backend_plugin
