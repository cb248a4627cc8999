cmake_minimum_required(VERSION 3.26...4.1)
project(tile_attn LANGUAGES CXX)

set(pure_hint "To install without the CUDA kernels, set TILE_ATTN_CUDA=0.")

# torch's headers and its C shim, found without importing torch.
set(torch_prefix "$ENV{TORCH_INSTALL_PREFIX}")
if(NOT torch_prefix)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE torch_prefix OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
file(TO_CMAKE_PATH "${torch_prefix}" torch_prefix)
if(NOT EXISTS "${torch_prefix}/include/torch/csrc/stable/version.h")
  message(FATAL_ERROR
    "Building tile-attn's CUDA kernels needs the headers of torch 2.10 or later. Install torch and "
    "pass --no-build-isolation, or set TORCH_INSTALL_PREFIX to the folder of an installed torch. "
    "${pure_hint}")
endif()

# The GPUs to build for, in CMake's spelling. The default runs on all from 8.0 on.
set(gpus "$ENV{CUDAARCHS}")
if(NOT gpus)
  set(gpus 80-real 90)
endif()

# One target is enough for CMake's own compiler checks, and much quicker than all of them.
set(CMAKE_CUDA_ARCHITECTURES 80-real)
if(NOT CMAKE_CUDA_COMPILER AND "$ENV{CUDACXX}" STREQUAL "")
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    message(FATAL_ERROR "No working nvcc was found: put it on PATH or set CUDACXX. ${pure_hint}")
  endif()
endif()
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.6)
  message(FATAL_ERROR
    "tile-attn needs CUDA 12.6 or later, not ${CMAKE_CUDA_COMPILER_VERSION}. ${pure_hint}")
endif()

if(gpus STREQUAL "native")
  set(gpus ${CMAKE_CUDA_ARCHITECTURES_NATIVE})
endif()
set(hopper FALSE)
set(portable_targets "")
foreach(gpu IN LISTS gpus)
  if(NOT gpu MATCHES "^(([0-9]+)[af]?)(-real|-virtual)?$" OR CMAKE_MATCH_2 LESS 80)
    message(FATAL_ERROR
      "tile-attn cannot be built for '${gpu}'. Set CUDAARCHS to GPUs from 80 on, such as '80;90'.")
  endif()
  set(name ${CMAKE_MATCH_1})
  # Making PTX takes twice as long as assembling it, and the source differs only at 9.0.
  set(ptx 90)
  if(CMAKE_MATCH_2 LESS 90)
    set(ptx 80)
  elseif(name MATCHES "f$")  # nvcc assembles a family's code only from that family's PTX.
    set(ptx ${name})
  endif()
  if(NOT gpu MATCHES "-virtual$")
    list(APPEND portable_targets "-gencode=arch=compute_${ptx},code=sm_${name}")
  endif()
  if(NOT gpu MATCHES "-real$")
    list(APPEND portable_targets "-gencode=arch=compute_${name},code=compute_${name}")
  endif()
  if(gpu MATCHES "^90a?(-real)?$")
    set(hopper TRUE)
  endif()
endforeach()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_SKIP_RPATH ON)  # torch has loaded its libraries before it loads this one.

add_library(tile_attn MODULE csrc/binding/ops.cpp)
target_include_directories(tile_attn PRIVATE csrc)
target_include_directories(tile_attn SYSTEM PRIVATE "${torch_prefix}/include")
target_compile_definitions(tile_attn PRIVATE TORCH_TARGET_VERSION=0x0209000000000000)
target_link_directories(tile_attn PRIVATE "${torch_prefix}/lib")
target_link_libraries(tile_attn PRIVATE torch_cpu ${CMAKE_DL_LIBS})

# Kernels see neither torch's headers nor the GPU list, so a compile cache can share each target
# between builds. The arguments after the family are nvcc's for its GPUs.
function(add_kernels family)
  file(GLOB sources CONFIGURE_DEPENDS "csrc/${family}/*.cu")
  add_library(${family} OBJECT ${sources})
  target_include_directories(${family} PRIVATE csrc)
  target_compile_options(${family} PRIVATE ${ARGN} -Xptxas=--warn-on-spills)
  set_target_properties(${family} PROPERTIES CUDA_ARCHITECTURES OFF)
  target_link_libraries(tile_attn PRIVATE ${family})
endfunction()

add_kernels(portable ${portable_targets})
if(hopper)
  add_kernels(hopper -gencode=arch=compute_90a,code=sm_90a)
else()
  target_sources(tile_attn PRIVATE csrc/binding/without_hopper.cpp)
endif()

install(TARGETS tile_attn DESTINATION tile_attn/_lib)
