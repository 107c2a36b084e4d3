# Every instantiation of an attention kernel, as family_type_dim. Each is a translation unit of its own.
set(instantiations
  decode_BFloat16_64   decode_BFloat16_128   decode_BFloat16_256
  decode_Float16_64    decode_Float16_128    decode_Float16_256
  decode_E4M3_64       decode_E4M3_128       decode_E4M3_256
  decode_E5M2_64       decode_E5M2_128       decode_E5M2_256
  prefill_BFloat16_64  prefill_BFloat16_128  prefill_BFloat16_192  prefill_BFloat16_256
  prefill_Float16_64   prefill_Float16_128   prefill_Float16_192   prefill_Float16_256
  mixed_BFloat16_64    mixed_BFloat16_128    mixed_BFloat16_256
  mixed_Float16_64     mixed_Float16_128     mixed_Float16_256
  latent_BFloat16_576  latent_BFloat16_1088  latent_Float16_576    latent_Float16_1088
  striped_BFloat16_576 striped_BFloat16_1088 striped_Float16_576   striped_Float16_1088
  general_BFloat16_64  general_BFloat16_128  general_BFloat16_256  general_BFloat16_576
  general_Float16_64   general_Float16_128   general_Float16_256   general_Float16_576)

set(RAPT_KERNELS ".*" CACHE STRING "Build only the instantiations that match this regular expression")
option(RAPT_HOPPER "Build for sm_90a. Without it an H100 runs the portable kernels, through their PTX" ON)
option(RAPT_PORTABLE "Also build for sm_80, with PTX for later GPUs" ON)
option(RAPT_BOUNDED_WAITS "For testing: a barrier that hangs gives up and reports a fault" OFF)

find_package(CUDAToolkit 12.5 REQUIRED)

list(FILTER instantiations INCLUDE REGEX "${RAPT_KERNELS}")
if(NOT RAPT_HOPPER)
  if(NOT RAPT_PORTABLE)
    message(FATAL_ERROR "RAPT_HOPPER and RAPT_PORTABLE are both off, which leaves no GPU to build for")
  endif()
  list(FILTER instantiations INCLUDE REGEX "^(decode|striped|general)")
endif()
set(kernel_sources kernels/append.cu kernels/merge.cu kernels/planner.cu)
if(RAPT_PORTABLE)
  set(portable --generate-code=arch=compute_80,code=[sm_80,compute_80])
endif()
set_source_files_properties(${kernel_sources} PROPERTIES COMPILE_OPTIONS "${portable}")
foreach(name IN LISTS instantiations)
  string(REPLACE "_" ";" fields ${name})
  list(POP_FRONT fields family dtype dim)
  configure_file(kernels/instance.cu.in ${name}.cu @ONLY)
  list(APPEND kernel_sources ${CMAKE_CURRENT_BINARY_DIR}/${name}.cu)
  set(options --ftz=true --prec-div=false --prec-sqrt=false)
  if(NOT family STREQUAL "general")
    list(APPEND options -Xptxas=--verbose)  # for report_ptxas.sh
  endif()
  if(family MATCHES "decode|striped|general")
    list(APPEND options ${portable})
  endif()
  set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/${name}.cu PROPERTIES COMPILE_OPTIONS "${options}")
  string(TOLOWER "${family}-${dtype}-${dim}" label)
  string(APPEND declarations "const void* ${name}();\n")
  string(APPEND entries "\n      {\"${family}\", DType::k${dtype}, ${dim}, \"${label}\", ${name}()},")
endforeach()
configure_file(dispatch/instances.cc.in instances.cc @ONLY)

add_library(rapt_cuda OBJECT ${kernel_sources} ${CMAKE_CURRENT_BINARY_DIR}/instances.cc
  dispatch/census.cc dispatch/features.cc dispatch/gpu.cc dispatch/kernel.cc dispatch/plan.cc dispatch/plan_cache.cc
  dispatch/schedules.cc dispatch/scratch.cc dispatch/select.cc dispatch/tuned.cc
  kernels/decode/launch.cc kernels/general/launch.cc kernels/latent/launch.cc kernels/mixed/launch.cc
  kernels/prefill/launch.cc kernels/striped/launch.cc kernels/registry.cc
  runtime/calls.cc runtime/counters.cc runtime/device.cc runtime/memory.cc runtime/stream.cc runtime/tensor_map.cc
  runtime/upload.cc)
target_include_directories(rapt_cuda PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(rapt_cuda PRIVATE CUDA::cudart_static)
set(launcher ${CMAKE_CUDA_COMPILER_LAUNCHER})
if(NOT RAPT_BOUNDED_WAITS)  # those take registers of their own
  list(PREPEND launcher sh ${CMAKE_CURRENT_SOURCE_DIR}/report_ptxas.sh)
endif()
set_target_properties(rapt_cuda PROPERTIES CUDA_STANDARD 20 CUDA_COMPILER_LAUNCHER "${launcher}")
if(RAPT_HOPPER)
  set(flags --generate-code=arch=compute_90a,code=sm_90a)
endif()
if(RAPT_BOUNDED_WAITS)
  list(APPEND flags -DRAPT_BOUNDED_WAITS)
endif()
target_compile_options(rapt_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")

target_sources(rapt PRIVATE $<TARGET_OBJECTS:rapt_cuda>)
target_link_libraries(rapt PRIVATE CUDA::cudart_static)
