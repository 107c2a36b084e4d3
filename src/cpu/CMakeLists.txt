target_sources(rapt PRIVATE append.cc attend.cc dispatch.cc merge.cc rotate.cc tuned_schedule.cc)

# kernel.cc, built for one instruction set. It is optimised in every configuration, since it relies on inlining.
function(rapt_add_cpu_kernel id name)
  string(TOLOWER ${id} isa)
  set(target rapt_cpu_${isa})
  add_library(${target} OBJECT kernel.cc)
  target_include_directories(${target} PRIVATE $<TARGET_PROPERTY:rapt,INCLUDE_DIRECTORIES>)
  target_compile_definitions(${target} PRIVATE RAPT_ISA=${isa} RAPT_KERNEL=k${id}Kernel RAPT_ISA_NAME="${name}")
  target_compile_options(${target} PRIVATE -O3 -fopenmp-simd -ffp-contract=fast -fno-trapping-math ${ARGN})
  target_sources(rapt PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

rapt_add_cpu_kernel(Baseline baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  rapt_add_cpu_kernel(Avx2 AVX2 -mavx2 -mfma -mf16c)
  rapt_add_cpu_kernel(Avx512 AVX-512 -mavx512f -mfma -mf16c -mprefer-vector-width=512)
  target_compile_definitions(rapt PRIVATE RAPT_X86_KERNELS)
endif()
