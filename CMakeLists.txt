cmake_minimum_required(VERSION 3.18)
project(gengap_fast LANGUAGES CXX)

if(CMAKE_CXX_COMPILER_ID STREQUAL "MSVC")
  message(WARNING "The CPU kernels need GCC or Clang. Installing the reference back end only.")
  return()
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
# Link-time optimization could move code from one instruction set into another.
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)
add_compile_options(-Wall -Wextra -Wno-psabi)

option(GENGAP_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
if(GENGAP_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=address,undefined)
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

pybind11_add_module(_native csrc/bindings.cpp csrc/isa.cpp csrc/runtime.cpp csrc/tensor.cpp)
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS})

# What only tests and benchmarks need stays out of wheels.
if(NOT SKBUILD_STATE STREQUAL "wheel")
  set(GENGAP_DEVELOPMENT ON)
  target_compile_definitions(_native PRIVATE GENGAP_DEVELOPMENT)
endif()

# Compiles every kernel for one instruction set, into the namespace gengap::<name>.
function(add_kernels name vector_bytes)
  add_library(kernels_${name} OBJECT
    csrc/kernels/dense_gram.cpp
    csrc/kernels/example_gradients.cpp
    csrc/kernels/factored_gram.cpp
    csrc/kernels/layer_moments.cpp
    csrc/kernels/pair_scores.cpp
    csrc/kernels/sign_scores.cpp
    csrc/kernels/sketch_gradients.cpp
    csrc/kernels/squared_gradients.cpp)
  if(GENGAP_DEVELOPMENT)
    target_sources(kernels_${name} PRIVATE csrc/kernels/fma_probe.cpp)
  endif()
  target_compile_definitions(kernels_${name} PRIVATE
    GENGAP_ISA=${name} GENGAP_VECTOR_BYTES=${vector_bytes})
  target_compile_options(kernels_${name} PRIVATE -ffp-contract=fast ${ARGN})
  target_link_libraries(_native PRIVATE kernels_${name})
endfunction()

add_kernels(baseline 16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  target_compile_definitions(_native PRIVATE GENGAP_X86)
  add_kernels(avx2 32 -mavx2 -mfma -mf16c)
  add_kernels(avx512 64 -mavx512f -mavx512vl -mavx512dq -mavx512bw -mfma -mf16c)
  if(GENGAP_DEVELOPMENT)
    add_kernels(avx512_shapes 64 -mavx2 -mfma -mf16c -O1)
  endif()
endif()

install(TARGETS _native LIBRARY DESTINATION gengap_fast/kernels)
