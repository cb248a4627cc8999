// Between torch's stable tensors and the kernels' views.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <array>
#include <vector>

#include "binding/stream.h"
#include "params.h"

namespace tile_attn {

using torch::stable::Tensor;

// An uninitialised, contiguous tensor on a GPU. `dtype` is one of the C shim's codes.
template <size_t kRank>
Tensor allocate(const std::array<int64_t, kRank>& sizes, int32_t dtype, int device) {
  std::array<int64_t, kRank> strides;
  int64_t elements = 1;
  for (size_t axis = kRank; axis-- > 0;) {
    strides[axis] = elements;
    elements *= sizes[axis] > 0 ? sizes[axis] : 1;
  }
  AtenTensorHandle handle = nullptr;
  STD_TORCH_CHECK(aoti_torch_empty_strided(kRank, sizes.data(), strides.data(), dtype,
                                           aoti_torch_device_type_cuda(), device,
                                           &handle) == AOTI_TORCH_SUCCESS,
                  "CUDA out of memory. tile_attn could not allocate ", elements, " elements");
  return Tensor(handle);
}

inline int32_t dtype_code(const Tensor& tensor) {
  int32_t dtype = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &dtype));
  return dtype;
}

inline bool is_fp8(const Tensor& tensor) {
  return dtype_code(tensor) == aoti_torch_dtype_float8_e4m3fn();
}

inline std::array<int64_t, 4> shape_of(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  return {sizes[0], sizes[1], sizes[2], sizes[3]};
}

inline Tensor allocate_like(const Tensor& tensor) {
  return allocate(shape_of(tensor), dtype_code(tensor), tensor.get_device_index());
}

inline std::array<int64_t, 4> output_shape(const Tensor& q, const Problem& problem) {
  return {q.size(0), q.size(1), q.size(2), problem.v_dim};
}

inline Tensor allocate_output(const Tensor& q, const Problem& problem) {
  return allocate(output_shape(q, problem), dtype_code(q), q.get_device_index());
}

// An axis of one element may have any stride, so it gets one that every kernel accepts.
inline View view_of(const Tensor& tensor) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  const auto stride = [&](int axis) { return sizes[axis] > 1 ? strides[axis] : sizes[3]; };
  return {static_cast<uint16_t*>(tensor.data_ptr()), stride(0), stride(1), stride(2)};
}

// The current stream of a device, and the temporary tensors of one call. torch's allocator keeps
// their memory safe for what was queued on that stream, even after they are freed.
class TorchQueue final : public Queue {
 public:
  explicit TorchQueue(int device_index) : guard_(device_index) {
    device = device_index;
    stream = current_stream(device_index);
  }

  void* scratch(int64_t bytes) override {
    return temporaries_.emplace_back(allocate<1>({bytes}, aoti_torch_dtype_uint8(), device))
        .data_ptr();
  }

  // Views a tensor in place or, if its rows are not aligned and contiguous, a copy of it.
  View readable(const Tensor& tensor) {
    const int fp8 = is_fp8(tensor);
    View view = view_of(tensor);
    const int64_t strides = view.batch_stride | view.row_stride | view.head_stride;
    const bool aligned =
        reinterpret_cast<uintptr_t>(view.data) % 16 == 0 && strides % (8 << fp8) == 0;
    if (!aligned || tensor.stride(3) != 1) {
      const Tensor& copy = temporaries_.emplace_back(allocate_like(tensor));
      TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(copy.get(), tensor.get(), /*non_blocking=*/1));
      view = view_of(copy);
    }
    return {view.data, view.batch_stride >> fp8, view.row_stride >> fp8, view.head_stride >> fp8};
  }

 private:
  torch::stable::accelerator::DeviceGuard guard_;
  std::vector<Tensor> temporaries_;
};

}  // namespace tile_attn
