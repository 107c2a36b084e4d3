cmake_minimum_required(VERSION 3.25)
file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(rapt VERSION ${version} LANGUAGES CXX)

include(CheckLanguage)
check_language(CUDA)
include(CMakeDependentOption)
cmake_dependent_option(RAPT_CUDA "Build the GPU kernels" ON CMAKE_CUDA_COMPILER OFF)
option(RAPT_PYTHON "Build the Python extension" OFF)
option(RAPT_BUILD_TESTS "Build the C++ tests" OFF)
option(RAPT_UNIT_TESTS "Among the C++ tests, build the unit tests. Off, they are only configured, for clang-tidy" ON)
option(RAPT_SANITIZE "Build with AddressSanitizer and UBSan, for the C++ tests" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CUDA_ARCHITECTURES OFF)  # src/cuda names them itself
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
if(RAPT_SANITIZE)
  if(RAPT_CUDA OR RAPT_PYTHON)
    message(FATAL_ERROR "RAPT_SANITIZE needs RAPT_CUDA=OFF and RAPT_PYTHON=OFF")
  endif()
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow)
  # By default UBSan reports and carries on, and the test would pass.
  add_compile_options(${sanitizers} -fno-sanitize-recover=all -g1)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(${sanitizers})
endif()

find_package(OpenMP REQUIRED COMPONENTS CXX)

add_library(rapt STATIC
  src/api/api.cc
  src/api/tuning.cc
  src/core/check_append.cc
  src/core/check_batch.cc
  src/core/check_chores.cc
  src/core/check_memory.cc
  src/core/check_merge.cc
  src/core/check_operands.cc
  src/core/check_rotation.cc
  src/core/check_sparse.cc
  src/core/fault.cc
  src/core/host_plan.cc
  src/core/key_tensors.cc
  src/core/overlap.cc
  src/core/require.cc)
target_include_directories(rapt PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE src)
target_compile_features(rapt PUBLIC cxx_std_20)
target_link_libraries(rapt PRIVATE OpenMP::OpenMP_CXX)

add_subdirectory(src/tuning)
add_subdirectory(src/cpu)
if(RAPT_CUDA)
  enable_language(CUDA)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)  # CMake learned this in 3.25.2
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  add_subdirectory(src/cuda)
else()
  target_sources(rapt PRIVATE src/cuda/absent.cc)
endif()
include(cmake/install.cmake)
if(RAPT_PYTHON)
  add_subdirectory(python/binding)
endif()
if(RAPT_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
