cmake_minimum_required(VERSION 3.26)
project(either LANGUAGES CXX)

find_package(OpenMP REQUIRED)
add_library(either MODULE csrc/threads.cpp)
target_link_libraries(either PRIVATE OpenMP::OpenMP_CXX)
install(TARGETS either DESTINATION either)

# Three usual ways to look for CUDA. Any that finds it turns the kernels on.
include(CheckLanguage)
check_language(CUDA)
find_package(CUDAToolkit QUIET)
find_program(NVCC nvcc PATHS /usr/local/cuda/bin)
if(CMAKE_CUDA_COMPILER OR CUDAToolkit_FOUND OR NVCC)
  enable_language(CUDA)
  target_sources(either PRIVATE csrc/twice.cu)
endif()
