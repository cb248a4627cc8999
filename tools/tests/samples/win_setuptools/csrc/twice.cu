__global__ void twice(float* values) { values[threadIdx.x] *= 2; }

extern "C" void launch_twice(float* values) { twice<<<1, 32>>>(values); }

extern "C" int twice_on_host(int value) { return 2 * value; }
