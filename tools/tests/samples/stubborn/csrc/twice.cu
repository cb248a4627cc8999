#include "factor.h"  // setuptools leaves it out of the sdist

__global__ void twice(float* values) { values[threadIdx.x] *= kFactor; }

void launch_twice(float* values) { twice<<<1, 32>>>(values); }
