__global__ void twice(float* values) { values[threadIdx.x] *= 2; }

void launch_twice(float* values) { twice<<<1, 32>>>(values); }
