# Every instantiation of an attention kernel, each a translation unit of its own. A name is the family, Q's type, the
# dims of Q and V, and the cache's type. Any is a type that is found at run time, and with a V dim of 0, V is part of K.
# Sparse ones end in Listed, or for records in Packed. A call takes the first that fits.
set(instantiations)
foreach(q E4M3 Any)  # these serve e5m2 caches too. At dim 256, FP8 decode would not fit the mixed kernel's registers
  list(APPEND instantiations
    prefill_${q}_64_64_E4M3 prefill_${q}_128_128_E4M3 prefill_${q}_192_128_E4M3 prefill_${q}_256_256_E4M3
    mixed_${q}_64_64_E4M3   mixed_${q}_128_128_E4M3   latent_${q}_576_0_E4M3)
endforeach()
list(APPEND instantiations latent_Any_576_512_E4M3)
foreach(q BFloat16 Float16)
  list(APPEND instantiations
    decode_${q}_64_64_${q}  decode_${q}_128_128_${q} decode_${q}_192_128_${q} decode_${q}_256_256_${q}
    prefill_${q}_64_64_Any  prefill_${q}_80_80_Any   prefill_${q}_96_96_Any
    prefill_${q}_128_128_Any prefill_${q}_192_128_Any prefill_${q}_256_256_Any
    mixed_${q}_64_64_${q}   mixed_${q}_128_128_${q}  mixed_${q}_192_128_${q}  mixed_${q}_256_256_${q}
    latent_${q}_576_0_Any   latent_${q}_576_512_Any
    striped_${q}_576_0_${q} striped_${q}_576_512_${q}
    general_${q}_64_64_Any  general_${q}_128_128_Any general_${q}_256_256_Any general_${q}_576_576_Any)
endforeach()
list(APPEND instantiations striped_Any_576_0_E4M3)
foreach(cache E4M3 E5M2)
  list(APPEND instantiations
    decode_Any_64_64_${cache} decode_Any_128_128_${cache} decode_Any_192_128_${cache} decode_Any_256_256_${cache})
endforeach()
foreach(dims 128_128 256_256)
  list(APPEND instantiations
    decode_BFloat16_${dims}_BFloat16_Listed decode_Float16_${dims}_Float16_Listed decode_Any_${dims}_E4M3_Listed)
endforeach()
foreach(family latent striped)
  list(APPEND instantiations ${family}_BFloat16_576_0_BFloat16_Listed ${family}_BFloat16_576_0_Any_Packed)
endforeach()
list(APPEND instantiations
  latent_E4M3_576_0_E4M3_Listed latent_Any_576_0_E4M3_Listed striped_Any_576_0_E4M3_Listed
  general_BFloat16_576_576_Any_Listed general_Float16_576_576_Any_Listed)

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
set(kernel_sources kernels/append.cu kernels/merge.cu kernels/pack.cu kernels/planner.cu kernels/rotate.cu)
if(RAPT_PORTABLE)
  set(portable --generate-code=arch=compute_80,code=[sm_80,compute_80])
endif()
set_source_files_properties(${kernel_sources} PROPERTIES COMPILE_OPTIONS "${portable}")
foreach(name IN LISTS instantiations)
  string(REPLACE "_" ";" fields ${name})
  list(APPEND fields Dense)
  list(POP_FRONT fields family q qk_dim v_dim cache sparsity)
  string(REPLACE "DType::kAny" "kAnyType" key
    "DType::k${q}, ${qk_dim}, ${v_dim}, DType::k${cache}, Sparsity::k${sparsity}")
  configure_file(kernels/instance.cu.in ${name}.cu @ONLY)
  list(APPEND kernel_sources ${CMAKE_CURRENT_BINARY_DIR}/${name}.cu)
  set(options --ftz=true --prec-div=false --prec-sqrt=false)
  if(NOT family STREQUAL "general")
    list(APPEND options -Xptxas=--verbose)  # for compile_kernel.sh
  endif()
  if(family MATCHES "decode|striped|general")
    list(APPEND options ${portable})
  endif()
  set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/${name}.cu PROPERTIES COMPILE_OPTIONS "${options}")
  string(REPLACE "_" "-" label ${name})
  string(TOLOWER ${label} label)
  string(APPEND declarations "const void* ${name}();\n")
  string(APPEND entries "\n      {\"${family}\", ${key}, \"${label}\", ${name}()},")
endforeach()
configure_file(dispatch/instances.cc.in instances.cc @ONLY)

add_library(rapt_cuda OBJECT ${kernel_sources} ${CMAKE_CURRENT_BINARY_DIR}/instances.cc
  dispatch/census.cc dispatch/features.cc dispatch/gpu.cc dispatch/kernel.cc dispatch/plan.cc dispatch/plan_cache.cc
  dispatch/row_kernels.cc dispatch/schedules.cc dispatch/scratch.cc dispatch/select.cc dispatch/tuned.cc
  kernels/decode/chores.cc kernels/decode/launch.cc kernels/general/launch.cc kernels/latent/launch.cc
  kernels/mixed/launch.cc kernels/prefill/launch.cc kernels/striped/launch.cc kernels/registry.cc
  runtime/calls.cc runtime/counters.cc runtime/device.cc runtime/memory.cc runtime/pdl.cc runtime/stream.cc
  runtime/tensor_map.cc runtime/upload.cc)
target_include_directories(rapt_cuda PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(rapt_cuda PRIVATE CUDA::cudart_static)
set(launcher ${CMAKE_CUDA_COMPILER_LAUNCHER})
if(NOT RAPT_BOUNDED_WAITS)  # those take registers of their own
  add_executable(finish_kernel tools/finish_kernel.cc)
  # The expression keeps a generator from adding a folder for the configuration.
  set_target_properties(finish_kernel PROPERTIES RUNTIME_OUTPUT_DIRECTORY $<1:${CMAKE_CURRENT_BINARY_DIR}>)
  set(finish ${CMAKE_CURRENT_BINARY_DIR}/finish_kernel)
  add_dependencies(rapt_cuda finish_kernel)
  set_source_files_properties(${kernel_sources} PROPERTIES OBJECT_DEPENDS ${finish})
  list(PREPEND launcher sh ${CMAKE_CURRENT_SOURCE_DIR}/tools/compile_kernel.sh ${finish})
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
