cmake_minimum_required(VERSION 3.26)
set(CMAKE_CUDA_ARCHITECTURES 75)  # as many projects do, whatever they are asked for
project(win_cmake LANGUAGES CXX CUDA)

find_package(CUDAToolkit REQUIRED)
find_library(ZLIB NAMES zlib REQUIRED)

add_library(version STATIC csrc/version.cpp)
add_library(scale MODULE csrc/scale.cu)
target_include_directories(scale PRIVATE include)
target_link_libraries(scale PRIVATE version ${ZLIB})
install(TARGETS scale DESTINATION win_cmake)
