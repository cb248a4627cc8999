#include "factor.h"

const char* version_of_zlib();

__global__ void scale(float* values) { values[threadIdx.x] *= FACTOR; }

extern "C" {
__declspec(dllexport) void launch(float* values) { scale<<<1, 32>>>(values); }
__declspec(dllexport) int factor() { return FACTOR; }
__declspec(dllexport) const char* zlib() { return version_of_zlib(); }
}
