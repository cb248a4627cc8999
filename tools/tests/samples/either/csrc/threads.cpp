#include <omp.h>

#include <stdexcept>

extern "C" int count_threads(int wanted) {
  int count = 0;
#pragma omp parallel num_threads(wanted) reduction(+ : count)
  count += omp_in_parallel();
  try {
    throw std::runtime_error("A wrongly linked C++ runtime shows only when it throws.");
  } catch (const std::exception&) {
    return count;
  }
}
