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

// Many threads get through GEMMs of a few rows in less time than it would take one of them to list
// the tasks. Each then takes an equal run of all the products' panels. Returns the number of those
// runs, or 0 if the GEMMs need `divide_gemms`.
int count_equal_runs(const MatrixShape& shape, const std::vector<Product>& products);

GemmDivision divide_gemms(const MatrixShape& shape, const std::vector<Product>& products);

}  // namespace backend_plugin
